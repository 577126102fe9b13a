from contextlib import closing

import pytest

from dnsguard.store.store import Store


@pytest.fixture
def store(tmp_path):
    with closing(Store(tmp_path, access="write")) as store:
        yield store
