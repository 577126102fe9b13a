"""The states in `tests/states`. A release trained each on `traffic()`, and gave it one incident."""

import subprocess

import pytest

from tests.helpers.support import ROOT
from tests.helpers.traffic import site

ANTIVIRUS = "antivirus.net"  # No ranking lists it.
each_archive = pytest.mark.parametrize(
    "archive", sorted(ROOT.glob("tests/states/*.tar.xz")), ids=lambda path: path.name
)


def traffic(hours=18, start_hour=0, seed=0):
    return site(hours, start_hour, seed, antivirus=ANTIVIRUS)


def unpack(archive, folder):
    subprocess.run(["tar", "-xf", archive, "-C", folder], check=True)
