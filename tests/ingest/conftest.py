import pytest

from tests.support import read


@pytest.fixture
def parse(tmp_path):
    """Read some bytes as a file. Its name is no matter, since formats go by content."""

    def parse(content):
        (tmp_path / "input").write_bytes(content)
        return read(tmp_path / "input")

    return parse
