import os
from datetime import UTC

import pytest

from tests.helpers.support import read


@pytest.fixture
def parse(tmp_path):
    """Read some bytes as a file. Its name is no matter, since formats go by content."""

    def parse(content, zone=UTC, written=None, **options):
        path = tmp_path / "input"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        if written:
            os.utime(path, (written, written))
        return read(path, zone=zone, **options)

    return parse
