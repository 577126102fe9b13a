"""The table of popular domains: Tranco's top 10,000 and top million, or a site's own ranking.

Reading a million names takes a second or two, so the table is cached on disk. It holds hashes under
a random key of its own, so that nobody can register a name that collides with a listed one.

A tier is a domain's class of popularity: unlisted, top million, top 10,000 or reverse zone.
"""

import functools
import hashlib
import importlib.util
import json
import re
import secrets
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Annotated, NamedTuple

import numpy as np

from dnsguard.config.settings import PACKAGED_RANKING
from dnsguard.core.tiers import TOP_10K, TOP_MILLION, UNLISTED
from dnsguard.errors import InputError
from dnsguard.jit import Bytes, inline, kernel
from dnsguard.jit.hashing import NAME_SEED, HashKey, avalanche, hash_bytes
from dnsguard.jit.primitives import byte, to_i64

MAX_RANKING_BYTES = 2**27
_LAST_RANKS = {TOP_10K: 10**4, TOP_MILLION: 10**6}
# These count as unlisted whatever their rank, so that a test tunnel under one of them is caught.
_EXAMPLE_DOMAINS = ["example.com", "example.net", "example.org", "example.edu", "example.co.uk"]
# A domain is never digits alone, so that the line `10,001,example.com` is not misread.
_RANKED_LINE = re.compile(
    r'"?(\d{1,12})(?:\.0)?"?\s*[,;\t]\s*"?(?!\d+(?:[\s,;"]|$))([^\s,;"]+?)\.?"?\s*(?:[,;\t].*)?'
)
# A line above the first rank is a title or a header, unless one of its cells is a domain.
_DOMAIN_CELL = re.compile(r'(?:^|[,;\t])\s*"?[\w.-]+\.[^\W\d][\w.-]*"?\s*(?:[,;\t]|$)')
_NEWLINE, _DOT = b"\n."
# An entry has a tier in its two low bits, and 30 bits of the name's hash above them.
_TIER_MASK, _TAG_MASK, _MIN_TAG = 3, 2**32 - 4, 4


class Popularity(NamedTuple):
    hash_key: HashKey
    entries: Annotated[np.ndarray, np.uint32]  # An open-addressing table, where 0 is empty.
    default_tier: int  # The tier of a domain that is not in the table.


@inline
def _tag_of(name_hash: int) -> int:
    return max(name_hash >> 32 & _TAG_MASK, _MIN_TAG)


@inline
def _place_of(entries: np.ndarray, name_hash: int) -> int:
    """Return the index of a name's entry, or of the empty one that the name would take."""
    place, tag = avalanche(name_hash) & len(entries) - 1, _tag_of(name_hash)
    while entries[place] and to_i64(entries[place]) & _TAG_MASK != tag:
        place = place + 1 & len(entries) - 1
    return place


@inline
def listed_tier(popularity: Popularity, name_hash: int) -> int:
    """Return a domain's tier, given the hash of its labels under the table's own key."""
    entry = to_i64(popularity.entries[_place_of(popularity.entries, name_hash)])
    return entry & _TIER_MASK if entry else popularity.default_tier


@kernel
def _set_tier(names: Bytes, tier: int, popularity: Popularity) -> int:
    """Enter dotted names into the table. Each name follows a newline, and is read backwards."""
    end, name_hash = len(names), NAME_SEED
    for at in range(len(names) - 1, -1, -1):
        if byte(names, at) in (_NEWLINE, _DOT):
            name_hash = hash_bytes(popularity.hash_key, name_hash, names, at + 1, end - at - 1)
            end = at
        if byte(names, at) == _NEWLINE:
            popularity.entries[_place_of(popularity.entries, name_hash)] = _tag_of(name_hash) | tier
            name_hash = NAME_SEED
    return 0


def _packaged_list(name: str) -> Path:
    """Return the file of one of MISP's warning lists. The package itself is not imported."""
    spec = importlib.util.find_spec("pymispwarninglists")
    if not spec or not spec.origin:
        raise InputError("popular_domains needs pymispwarninglists. Install it, or set null.")
    return Path(spec.origin).parent / "data/misp-warninglists/lists" / name / "list.json"


def _packaged_names(name: str) -> list[str]:
    return list(json.loads(_packaged_list(name).read_bytes())["list"])


def dynamic_dns_providers() -> list[str]:
    """Return the domains under which anyone can get a name."""
    return [name.strip(".").lower() for name in _packaged_names("dynamic-dns")]


def _packaged_ranking() -> dict[int, list[str]]:
    """Return Tranco's domains by tier."""
    return {TOP_MILLION: _packaged_names("tranco"), TOP_10K: _packaged_names("tranco10k")}


def _read_ranking(path: Path) -> dict[int, list[str]]:
    """Return the domains of a `rank,domain` file by tier."""
    with path.open(encoding="utf-8-sig") as lines:
        ranking: dict[int, list[str]] = {TOP_MILLION: [], TOP_10K: []}
        has_begun = False
        for number, line in enumerate(map(str.strip, lines), 1):
            if found := _RANKED_LINE.fullmatch(line):
                rank, name, has_begun = int(found[1]), found[2].lower(), True
                name = name if name.isascii() else name.encode("idna").decode()
                for tier, last_rank in _LAST_RANKS.items():
                    if rank <= last_rank:
                        ranking[tier].append(name)
                        break
            elif line.strip(" \t,;")[:1] not in "#" and (
                has_begun or _DOMAIN_CELL.search(line[:999])
            ):
                raise ValueError(f"line {number} is {line[:60]!a}, and not like 10001,example.com")
    if not any(ranking.values()):
        raise ValueError("it has no `rank,domain` line with a rank up to a million")
    return ranking


def _build_table(ranking: dict[int, list[str]]) -> Popularity:
    """Return the table for domains by tier. A domain that is given twice takes its later tier.

    A dynamic-DNS provider is unlisted whatever its rank, because anyone can use it.
    """
    ranking = ranking | {UNLISTED: [*dynamic_dns_providers(), *_EXAMPLE_DOMAINS]}
    size = 1 << (7 * sum(map(len, ranking.values())) // 4 + 64).bit_length()
    key = HashKey.from_secret(secrets.token_bytes(32))
    popularity = Popularity(key, np.zeros(size, np.uint32), UNLISTED)
    for tier, names in ranking.items():
        _set_tier(np.frombuffer("\n".join(["", *names]).encode(), np.uint8), tier, popularity)
    return popularity


@functools.lru_cache(maxsize=2)
def _cached_table(path: Path, is_packaged: bool, version: tuple[int, ...]) -> Popularity:
    """Return a ranking's table from the cache on disk. A missing or damaged one is built anew."""
    from dnsguard.jit import cache

    code = Path(__file__).read_bytes()
    digest = hashlib.sha256(repr((path, version)).encode() + code).hexdigest()[:16]
    folder = cache.root() / f"popularity-{digest}"
    unreadable = OSError, EOFError, ValueError, KeyError, zipfile.BadZipFile
    with suppress(*unreadable), np.load(folder / "table.npz") as file:
        cache.mark_used(folder)
        return Popularity(HashKey(*file["key"].tolist()), file["entries"], UNLISTED)
    popularity = _build_table(_packaged_ranking() if is_packaged else _read_ranking(path))
    with suppress(OSError):  # A cache that has no room only costs time.
        folder.mkdir(exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder) as new:
            np.savez(new, key=popularity.hash_key, entries=popularity.entries)
            new.flush()
            (folder / "table.npz").unlink(missing_ok=True)
            (folder / "table.npz").hardlink_to(new.name)
    return popularity


def load_popularity(source: str | None) -> Popularity:
    """Return the table for a value of `popular_domains`.

    With no ranking, any domain might be a busy one, so all are put in the top tier.
    """
    if source is None:
        return Popularity(HashKey(0, 0), np.zeros(1, np.uint32), TOP_10K)
    is_packaged = source == PACKAGED_RANKING
    path = _packaged_list("tranco") if is_packaged else Path(source).expanduser().absolute()
    try:
        if (status := path.stat()).st_size > MAX_RANKING_BYTES:
            raise ValueError(f"it is larger than {MAX_RANKING_BYTES >> 20} MiB")
        return _cached_table(path, is_packaged, (status.st_size, status.st_mtime_ns))
    except UnicodeDecodeError:
        cause = "it is not UTF-8 text. Unpack it, or save it as CSV in UTF-8"
    except (OSError, ValueError) as error:
        cause = str(error.strerror if isinstance(error, OSError) else error)
    raise InputError(f"Cannot use {path} as popular_domains: {cause}.")
