"""Finding the files that rotation has made of a log."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from dnsguard.core.times import DAY_SECONDS, SECOND

_STAMP = r"[._-]+\d[\d.:_T+-]*"  # A number, a date, or the times of opening and closing.
_PACKED = r"(\.(gz|bz2|xz|zst))?"
_THREAD_FILE = re.compile(r"\.\d{1,3}\.json")  # Suricata's threads write these side by side.


def is_rotated_name(log: Path, name: str) -> bool:
    """Whether the name is the log's with a stamp, either after it or before its extension."""
    stem, suffix = re.escape(log.stem), re.escape(log.suffix)
    if _THREAD_FILE.fullmatch(name.removeprefix(log.stem)):
        return False
    return bool(re.fullmatch(f"{stem}({suffix}{_STAMP}|{_STAMP}{suffix}){_PACKED}", name))


def related_files(log: Path, since: int) -> list[tuple[int, Path]]:
    """List the files that are named after the log, each with its time, the newest first.

    They lie beside the log, or in those of Zeek's archive folders that have changed since then.
    """
    found = {}
    for folder in (log.parent, *_archive_folders(log, since)):
        with suppress(PermissionError, FileNotFoundError):
            for path in folder.iterdir():
                is_named = re.match(f"{re.escape(log.stem)}[._-]", path.name)
                with suppress(FileNotFoundError):
                    if is_named and path != log and path.is_file():
                        found[path.resolve()] = path.stat().st_mtime_ns, path
    return sorted(found.values(), reverse=True)


def _archive_folders(log: Path, since: int) -> Iterator[Path]:
    """Zeek writes to spool/NODE, which logs/current links to, and archives to logs/DATE."""
    spool = log.parent.resolve().parent
    roots = [log.parent.parent] if log.parent.name == "current" else []
    roots += [spool.parent / "logs"] if spool.name == "spool" else []
    for root in roots:
        for folder in root.glob("[0-9][0-9][0-9][0-9]-[0-9][0-9]-[0-9][0-9]"):
            with suppress(OSError):
                if folder.stat().st_mtime_ns > since - DAY_SECONDS * SECOND:
                    yield folder
