"""The manual against the program."""

import re
import shlex
import tomllib
from dataclasses import fields

import click
import pytest

from dnsguard.cli import app
from dnsguard.config import Config
from tests.helpers.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def commands_in(text):
    blocks = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL))
    return re.findall(r"^(?:\S*/)?dnsguard (.*)", blocks, re.MULTILINE) + re.findall(
        r"`dnsguard ([^`]*)`", text
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_command_and_option_exists(page):
    for line in commands_in(page.read_text()):
        words, command = shlex.split(line, comments=True), app
        while isinstance(command, click.Group) and words and words[0].islower():
            command = command.commands[words.pop(0)]
        known = {option for parameter in command.params for option in parameter.opts}
        assert {word for word in words if word.startswith("--")} <= known, line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https://)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_each_source_file_that_is_named_exists(page):
    paths = re.findall(r"`([\w/]+\.py|(?:tests|configs|scripts)/[\w./]*)`", page.read_text())
    folders = ROOT, ROOT / "dnsguard"
    assert [path for path in paths if not any((f / path).exists() for f in folders)] == []


def test_the_table_of_layers_is_the_import_contract():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    layers = project["tool"]["importlinter"]["contracts"][0]["layers"]
    section = (ROOT / "docs/architecture.md").read_text().split("## Layers")[1].split("##")[0]
    cells = re.findall(r"^\| (`[^|]*) \|", section, re.MULTILINE)
    assert [" | ".join(re.findall(r"`(\w+)", cell)) for cell in cells] == layers


def test_the_example_of_a_game_with_context_gives_each_context_its_own_room():
    _, code = re.findall(r"```python\n(.*?)```", (ROOT / "docs/game.md").read_text(), re.DOTALL)
    exec(code, names := {})
    clerk, editor = names["net"](names["signal"].covers).sum(axis=1)
    assert editor / clerk == pytest.approx(100, rel=0.3)  # An editor uploads 100 times as much.


def test_each_configuration_key_is_in_the_manual():
    text = (ROOT / "docs/configuration.md").read_text()
    assert [key.name for key in fields(Config) if f"`{key.name}`" not in text] == []


def test_each_test_that_holds_a_promise_exists():
    cells = re.findall(r"\| ([^|]*test_[^|]*) \|$", (ROOT / "docs/promises.md").read_text(), re.M)
    assert len(cells) > 20
    for word in re.findall(r"`([^`]*)`", " ".join(cells)):
        if "test_" in word:
            source = (ROOT / "tests" / f"{word}.py").read_text()
        else:
            assert word in source
