"""Manages the folders in which numba caches kernels, and adds the checks that numba lacks.

numba notices a change only to a kernel's own file, though helpers and constants from other files
are compiled into the kernel. So a folder's name holds a hash of every source that the kernel's
module imports. numba also runs cached machine code unchecked, so each folder holds a checksum.
"""

import atexit
import fcntl
import functools
import hashlib
import logging
import os
import re
import shutil
import sys
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numba
from llvmlite import binding

log = logging.getLogger(__name__)

_PACKAGE = Path(__file__).parents[1]
_IMPORT = re.compile(rb"^from (dnsguard[\w.]*) import (\([^)]*|.*)", re.MULTILINE)
_COMPILER = f"{__package__}.compiler"
_FOLDER_NAME = re.compile(r"(.*-)?[0-9a-f]{16}")
KEPT_UNUSED_SECONDS = 30 * 86400


@functools.cache
def root() -> Path:
    """Return the user's cache folder, or a temporary one if that cannot be written."""
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "dnsguard")
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, RuntimeError) as error:  # RuntimeError means that the user has no home.
        log.warning("Cannot keep the compiled code (%s). Set XDG_CACHE_HOME.", error)
        folder = Path(tempfile.mkdtemp(prefix="dnsguard-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def folder_of(kernel: Callable[..., int]) -> Path:
    """Return a kernel's cache folder, whose name changes with the sources and the platform."""
    return root() / f"{kernel.__module__}.{kernel.__name__}-{_digest(kernel.__module__)}"


def is_intact(folder: Path) -> bool:
    """Return whether a cache folder has a checksum that matches its compiled files."""
    try:
        return (folder / "checksum").read_bytes() == _checksum(folder)
    except OSError:
        return False


def write_checksum(folder: Path) -> None:
    (folder / "checksum").write_bytes(_checksum(folder))


def mark_used(folder: Path) -> None:
    """Update a cache folder's modification time, so that `delete_unused` keeps the folder."""
    with suppress(OSError):
        os.utime(folder)


def delete_unused() -> None:
    """Delete the folders that nothing has loaded for a month.

    Age decides, and not the version, because several installs may share one cache.
    """
    for folder in root().iterdir():
        with suppress(OSError):
            is_old = folder.stat().st_mtime < time.time() - KEPT_UNUSED_SECONDS
            if is_old and _FOLDER_NAME.fullmatch(folder.name):
                shutil.rmtree(folder)


@contextmanager
def compile_lock() -> Iterator[None]:
    """Let one process compile at a time, so that waiting processes can reuse the compiled code."""
    descriptor = os.open(root(), os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _checksum(folder: Path) -> bytes:
    files = sorted(folder.glob("*/*.nb[ic]"))
    return b"%r" % [(path.name, zlib.crc32(path.read_bytes())) for path in files]


@functools.cache
def _digest(module: str) -> str:
    """Return a hash of all that affects a module's machine code or invalidates numba's cache."""
    processor = binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
    mtime = Path(sys.modules[module].__file__ or "").stat().st_mtime
    setting = sys.version, numba.__version__, processor, _PACKAGE, mtime, os.geteuid()
    digest, modules = hashlib.sha256(repr(setting).encode()), [module, _COMPILER]
    for name in modules:
        source_digest, imported = _read_module(name)
        digest.update(source_digest)
        modules += [other for other in imported if other not in modules]
    return digest.hexdigest()[:16]


@functools.cache
def _read_module(module: str) -> tuple[bytes, list[str]]:
    """Return the digest of a module's source, and the package's modules that it imports."""
    source = _source_path(module).read_bytes()
    imported = []
    for parent, names in _IMPORT.findall(source):
        imported.append(parent.decode())
        if _source_path(parent.decode()).stem == "__init__":
            children = (f"{parent.decode()}.{name}" for name in re.findall(r"\w+", names.decode()))
            imported += [child for child in children if _source_path(child).exists()]
    return hashlib.sha256(source).digest(), list(dict.fromkeys(imported))


@functools.cache
def _source_path(module: str) -> Path:
    path = _PACKAGE.joinpath(*module.split(".")[1:])
    return path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
