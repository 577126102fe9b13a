import shutil

import pytest

from tests.helpers.nats_server import Server


@pytest.fixture
def server(tmp_path, monkeypatch):
    if not shutil.which("nats-server"):
        pytest.skip("needs nats-server")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    with Server(tmp_path) as server:
        yield server
