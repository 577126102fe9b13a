"""Running a command in a fork of a process that has imported dnsguard and loaded its kernels.

That saves most of a second on each of the tests' many short commands.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload([__name__, "tests.helpers.preloaded"])


def _settings():
    """Return all that a fork takes from the first process, and that a test might change."""
    return Path.cwd(), {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}


_FIRST_SETTINGS = _settings()


def can_fork():
    return _settings() == _FIRST_SETTINGS


def _run_main(arguments, folder):
    from dnsguard.__main__ import main

    for descriptor, name in enumerate(("stdout", "stderr"), 1):
        os.dup2(os.open(Path(folder, name), os.O_WRONLY | os.O_CREAT), descriptor)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    sys.argv = ["dnsguard", *arguments]
    main()


def run_forked(arguments, timeout):
    with tempfile.TemporaryDirectory() as folder:
        process = _CONTEXT.Process(target=_run_main, args=(arguments, folder))
        process.start()
        process.join(timeout)
        if process.is_alive():
            process.kill()
            raise subprocess.TimeoutExpired(arguments, timeout)
        printed = (Path(folder, name).read_bytes() for name in ("stdout", "stderr"))
        return subprocess.CompletedProcess(arguments, process.exitcode, *printed)
