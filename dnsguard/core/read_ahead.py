"""Making items early, in other threads. Kernels and decompressors run without the GIL."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

_Item = TypeVar("_Item")


def read_ahead(items: Iterable[_Item], depth: int = 2) -> Iterator[_Item]:
    """The same items, made a few steps early."""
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
    """For iterators that are begun in turn. The next `most` each make `count` items early."""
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
