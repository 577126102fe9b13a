"""`python -m benchmarks.kills`: 200 kills of the daemon, and as many of its worker as come up."""

import random
import tempfile
from pathlib import Path

from dnsguard.evaluate.pcap_writer import write_capture
from tests.helpers import kills, traffic
from tests.helpers.following import Following


def main():
    with tempfile.TemporaryDirectory() as folder, Following(Path(folder)) as following:
        write_capture(day := following.folder / "day.pcap", traffic.site(24))
        following.command("train", day)
        print(
            "Nothing was lost or opened twice:", dict(kills.endure(following, 200, random.Random()))
        )


if __name__ == "__main__":
    main()
