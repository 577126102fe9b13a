"""The package as a user gets it: installed away from the checkout."""

import os
import re
import shutil
import subprocess
import sys

import pytest

from tests.helpers.support import ROOT


def call(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_from_an_install(tmp_path, source):
    pip, options = (sys.executable, "-m", "pip"), ("--no-deps", "--no-build-isolation")
    package = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        call("git", "clone", ROOT, tmp_path / "clone")
        call(*pip, "wheel", *options, "--wheel-dir", tmp_path, tmp_path / "clone")
        (package,) = tmp_path.glob("*.whl")
    call(*pip, "install", *options, "--target", tmp_path / "site", package)
    (tmp_path / "empty").mkdir()
    there = {"cwd": tmp_path / "empty", "env": os.environ | {"PYTHONPATH": str(tmp_path / "site")}}
    assert str(tmp_path) in call(sys.executable, "-c", "import dnsguard; print(dnsguard)", **there)
    command = tmp_path / "site" / "bin" / "dnsguard"
    assert "Leak bound" in call(command, "model", "show", **there)
    if source == "wheel":  # A new install compiles every kernel, which once is enough to show.
        assert "example.com" in call(command, "demo", **there)
    for shipped in ("systemd/dnsguard.service", "configs/dnsguard.yaml"):
        assert (tmp_path / "site" / "share" / "dnsguard" / shipped).exists()


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_the_unit_is_confined():
    report = call(
        "systemd-analyze", "security", "--offline=true", ROOT / "systemd" / "dnsguard.service"
    )
    assert float(re.search(r"Overall exposure level.*: ([\d.]+)", report)[1]) <= 2.5
