"""What is made once for this machine and these kernels, and kept on disk."""

import functools
import hashlib
import logging
import os
import tempfile
from pathlib import Path

from dnsguard.folders import cache_folder

log = logging.getLogger(__name__)

_unkept: dict[str, bytes] = {}


def has(name: str) -> bool:
    return name in _unkept or (_folder() / name).exists()


def read(name: str) -> bytes:
    return _unkept.get(name) or (_folder() / name).read_bytes()


def keep(name: str, made: bytes) -> None:
    try:
        _write(_folder() / name, made)
    except OSError as error:
        if not _unkept:
            log.warning("Cannot keep the compiled code (%s). Set XDG_CACHE_HOME.", error)
        _unkept[name] = made


def _write(path: Path, made: bytes) -> None:
    """Several processes may make it at once, so each has a draft of its own."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as draft:
        draft.write(made)
        draft.flush()
        os.fsync(draft.fileno())
    Path(draft.name).replace(path)


@functools.cache
def _folder() -> Path:
    """It is named by all that shapes the code: every kernel's source, LLVM and the processor."""
    import llvmlite.binding as llvm

    machine = (llvm.llvm_version_info, llvm.get_host_cpu_name(), llvm.get_host_cpu_features())
    digest = hashlib.sha256(repr(machine).encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py"), key=str):
        if b"dnsguard.kernels" in (source := path.read_bytes()):
            digest.update(source)
    return cache_folder() / digest.hexdigest()[:16]
