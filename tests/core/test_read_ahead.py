import pytest

from dnsguard.core.read_ahead import read_ahead_many


def test_a_head_start_changes_no_item_and_goes_only_so_far():
    made = []

    def items(number):
        for step in range(5):
            made.append((number, step))
            yield number, step

    streams = read_ahead_many([items(number) for number in range(6)], 2, 3)
    assert next(streams[0]) == (0, 0)
    assert next(streams[1]) == (1, 0)
    assert {(1, 2), (0, 0)} <= set(made) <= {(0, 0), *((n, s) for n in (1, 2) for s in range(3))}
    rest = [item for stream in streams for item in stream]
    assert rest == [(n, step) for n in range(6) for step in range(n < 2, 5)]


def test_a_fault_in_a_head_start_reaches_the_reader():
    def broken():
        yield 1
        raise OSError("gone")

    first, second = read_ahead_many([iter([0]), broken()], 2, 3)
    assert list(first) == [0]
    with pytest.raises(OSError, match="gone"):
        list(second)
