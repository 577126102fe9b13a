"""Runs iterators ahead in background threads. Kernels and decompressors release the GIL."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

_Item = TypeVar("_Item")


def read_ahead(items: Iterable[_Item], depth: int = 2) -> Iterator[_Item]:
    """Yield the items, while a background thread produces up to `depth` of them in advance."""
    iterator, thread = iter(items), ThreadPoolExecutor(1)
    try:
        coming = [thread.submit(next, iterator, None) for _ in range(depth)]
        while (item := coming.pop(0).result()) is not None:
            coming.append(thread.submit(next, iterator, None))
            yield item
    finally:
        thread.shutdown(wait=False, cancel_futures=True)


def read_ahead_many(
    iterators: Sequence[Iterator[_Item]], most: int, count: int
) -> list[Iterator[_Item]]:
    """Return wrappers that read ahead for iterators which will be started one after another.

    When one is started, up to `most` of the later ones each produce their first `count` items in
    background threads.
    """
    threads = ThreadPoolExecutor(most)
    waiting: dict[int, Future[list[_Item]]] = {}
    unstarted = dict(enumerate(iterators))

    def items_of(number: int) -> Iterator[_Item]:
        unstarted.pop(number, None)
        for later in list(itertools.islice(unstarted, most - len(waiting))):
            waiting[later] = threads.submit(list, itertools.islice(unstarted.pop(later), count))
        if number in waiting:
            early = waiting[number].result()[::-1]
            while early:
                yield early.pop()
            del waiting[number]
        yield from iterators[number]

    return list(map(items_of, range(len(iterators))))
