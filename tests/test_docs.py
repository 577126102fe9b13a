"""The manual against the program."""

import re
import shlex

import click
import pytest

from dnsguard.cli import app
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
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_each_test_that_holds_a_promise_exists():
    cells = re.findall(r"\| ([^|]*test_[^|]*) \|$", (ROOT / "docs/promises.md").read_text(), re.M)
    assert len(cells) > 20
    for word in re.findall(r"`([^`]*)`", " ".join(cells)):
        if "test_" in word:
            source = (ROOT / "tests" / f"{word}.py").read_text()
        else:
            assert word in source
