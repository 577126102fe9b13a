"""The cache of compiled code, tried on a copy of the package that holds one small kernel."""

import os
import shutil
import subprocess
import sys
import time

import pytest

from dnsguard.jit import INTERPRETED
from dnsguard.jit.cache import KEPT_UNUSED_SECONDS
from tests.helpers.support import ROOT

pytestmark = pytest.mark.skipif(INTERPRETED, reason="only compiled kernels are cached")

KERNEL = """
from dnsguard.constant import FACTOR
from dnsguard.jit import kernel

@kernel
def scaled(number: int) -> int:
    return FACTOR * number
"""
PROGRAM = """
import logging
logging.basicConfig(level=logging.INFO)
from dnsguard.small import scaled
print(scaled(7))
"""


class Checkout:
    def __init__(self, folder, cache_home):
        self.folder, self.cache = folder, cache_home / "dnsguard"
        shutil.copytree(ROOT / "dnsguard", folder / "dnsguard")
        (folder / "dnsguard" / "small.py").write_text(KERNEL)
        self.set_factor(6)

    def set_factor(self, factor):
        (self.folder / "dnsguard" / "constant.py").write_text(f"FACTOR = {factor}\n")

    def run(self, *before):
        """Return the kernel's result, and whether it had to be compiled."""
        done = subprocess.run(
            [*before, sys.executable, "-B", "-c", PROGRAM],
            **{"cwd": self.folder, "capture_output": True, "text": True},
            env=os.environ | {"XDG_CACHE_HOME": str(self.cache.parent)},
        )
        assert done.returncode == 0, done.stderr
        self.log = done.stderr
        return int(done.stdout), "Compiling for this machine" in done.stderr


@pytest.fixture
def checkout(tmp_path):
    return Checkout(tmp_path / "checkout", tmp_path / "cache")


def truncated(content):
    return content[: len(content) // 2]


def with_flipped_machine_code(content):
    start = content.index(b"\x7fELF") + 64  # The code follows the object file's header.
    flipped = bytes(value ^ 0xFF for value in content[start : start + 64])
    return content[:start] + flipped + content[start + 64 :]


def test_a_damaged_cache_is_compiled_again(checkout):
    assert checkout.run() == (42, True)
    for pattern, damage in (
        ("*.nbc", truncated),
        ("*.nbc", with_flipped_machine_code),
        ("*.nbi", truncated),
    ):
        (path,) = checkout.cache.rglob(pattern)
        path.write_bytes(damage(path.read_bytes()))
        assert checkout.run() == (42, True)
    assert checkout.run() == (42, False)


def test_a_changed_constant_in_an_imported_file_gets_a_new_folder(checkout):
    checkout.run()
    checkout.set_factor(7)
    assert checkout.run() == (49, True)
    assert len(list(checkout.cache.iterdir())) == 2


def test_a_cache_that_cannot_be_written_only_costs_time(checkout):
    checkout.cache.parent.write_text("This file stands where the folder should be.")
    assert checkout.run() == (42, True)
    assert "XDG_CACHE_HOME" in checkout.log


def test_a_cache_with_no_room_only_costs_time(checkout):
    assert checkout.run("prlimit", "--fsize=1000") == (42, True)
    assert "compiled in memory" in checkout.log
    assert checkout.run() == (42, True)


def test_only_folders_that_no_checkout_has_loaded_for_a_month_are_deleted(checkout, tmp_path):
    other = Checkout(tmp_path / "other", checkout.cache.parent)
    checkout.run()
    (unused,) = checkout.cache.iterdir()
    other.run()
    (foreign := checkout.cache / "notes").mkdir()
    for folder in checkout.cache.iterdir():
        os.utime(folder, (0, time.time() - KEPT_UNUSED_SECONDS - 60))
    assert other.run() == (42, False)
    checkout.set_factor(7)
    assert checkout.run() == (49, True)
    assert not unused.exists()
    assert foreign.exists()
    assert other.run() == (42, False)
