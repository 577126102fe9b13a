import shutil

import pytest
from hypothesis import HealthCheck, settings

from dnsguard.evaluate.pcap_writer import write_capture
from tests.helpers import traffic
from tests.helpers.following import Following
from tests.helpers.lab import Lab
from tests.helpers.support import run

# Seeded, and with no deadline, since the first example may pay for compilation.
settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def site_day(tmp_path_factory):
    """A capture of one synthetic day at a small site."""
    path = tmp_path_factory.mktemp("site") / "day.pcap"
    write_capture(path, traffic.site(hours=24))
    return path


@pytest.fixture(scope="session")
def _trained_once(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    write_capture(folder / "day.pcap", traffic.site(hours=24, most_names=20))
    run("train", folder / "day.pcap", "--state", folder / "state")
    return folder / "state"


@pytest.fixture
def trained_state(_trained_once, tmp_path):
    """A state that has learned a quiet day, and so holds no incident."""
    return shutil.copytree(_trained_once, tmp_path / "trained")


@pytest.fixture
def lab(tmp_path):
    with Lab(tmp_path) as lab:
        yield lab


@pytest.fixture
def following(tmp_path):
    with Following(tmp_path) as following:
        yield following
