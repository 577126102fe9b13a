"""Finds the rotated and archived files of a log."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from dnsguard.core.times import DAY_SECONDS, SECOND

# A rotation suffix: a number, a date, or the times at which the file was opened and closed.
_ROTATION = r"[._-]+\d[\d.:_T+-]*"
_COMPRESSED = r"(\.(gz|bz2|xz|zst))?"
# Suricata writes one such file for each thread; they are not rotated files.
_THREAD_FILE = re.compile(r"\.\d{1,3}\.json")


def is_rotated_name(log: Path, name: str) -> bool:
    """Return whether `name` is the log's name plus a rotation number or date.

    The number or date may come before or after the extension, and the file may be compressed.
    """
    stem, suffix = re.escape(log.stem), re.escape(log.suffix)
    if _THREAD_FILE.fullmatch(name.removeprefix(log.stem)):
        return False
    return bool(re.fullmatch(f"{stem}({suffix}{_ROTATION}|{_ROTATION}{suffix}){_COMPRESSED}", name))


def related_files(log: Path, since: int) -> list[tuple[int, Path]]:
    """Return (modification time, path) for each file named after the log, newest first.

    The search covers the log's folder, and Zeek's archive folders that have changed recently enough
    to hold a file written after `since`.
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
    """Yield Zeek's daily archive folders that were modified later than a day before `since`.

    Zeek writes to spool/NODE, which logs/current links to, and archives to logs/DATE.
    """
    spool = log.parent.resolve().parent
    roots = [log.parent.parent] if log.parent.name == "current" else []
    roots += [spool.parent / "logs"] if spool.name == "spool" else []
    for root in roots:
        for folder in root.glob("[0-9][0-9][0-9][0-9]-[0-9][0-9]-[0-9][0-9]"):
            with suppress(OSError):
                if folder.stat().st_mtime_ns > since - DAY_SECONDS * SECOND:
                    yield folder
