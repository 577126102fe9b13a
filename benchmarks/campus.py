"""What the benchmarks share: a day of Zeek logs as a pcap, and printing a figure by its target."""

import random
import re
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from dnsguard.core.addresses import address_from_words
from dnsguard.core.times import DAY_SECONDS, SECOND
from dnsguard.evaluate.pcap_writer import Packet, Question, write_capture
from dnsguard.ingest.files.inputs import Inputs

DAY = DAY_SECONDS * SECOND
DNSGUARD = shutil.which("dnsguard", path=Path(sys.executable).parent)
PAPER_CONFIG = Path(__file__).parents[1] / "configs" / "paper.yaml"


def hourly_logs(folder):
    logs = sorted(Path(folder).iterdir())
    if len(logs) != 24:
        sys.exit(f"{folder} must hold one day as 24 hourly logs.")
    return logs


def packets(inputs, change_name=lambda name: name):
    """The logs name no source port, so each query gets a random one, as from a real client."""
    ports = random.Random(1)
    for batch in Inputs(inputs):
        fields = ["time", "client_hi", "client_lo", "server_hi", "server_lo", "type"]
        for (time, *words, query_type), name in zip(
            batch.rows[fields].tolist(), batch.names(), strict=True
        ):
            client, server = address_from_words(*words[:2]), address_from_words(*words[2:])
            question = Question(change_name(name), query_type)
            yield Packet(time, client, server, question, ports.randrange(1024, 65536))


def as_pcap(inputs, path, **options):
    write_capture(path, packets(inputs, **options))
    return path


def megabytes(pid, field="VmHWM"):
    """A process's peak memory, or with VmRSS its present one. 0 once it has ended."""
    with suppress(OSError):
        if found := re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text()):
            return int(found[1]) * 1024 / 1e6
    return 0


class Targets:
    def __init__(self):
        self.missed = 0

    def check(self, figure, target, is_met):
        print(f"{'met   ' if is_met else 'MISSED'}  {figure}  (target: {target})", flush=True)
        self.missed += not is_met

    def exit(self):
        sys.exit(1 if self.missed else 0)
