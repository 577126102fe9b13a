"""Record the sample captures. As root, in the repository: `python -m pcaps.make`.

All traffic stays between two network namespaces. The resolver answers every name by itself.
"""

import lzma
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from dnsguard.cli.replay import DEMO_CAPTURE
from tests.helpers.lab import Lab, stop, wait_for

HERE = Path(__file__).parent
RESOLVER = "10.53.0.53"
CLIENTS = [f"10.53.0.{host}" for host in range(11, 17)]
SITES = {
    "debian.org": ["www", "security", "lists", "bugs"],
    "wikipedia.org": ["en", "de", "en.m", "www"],
    "python.org": ["www", "docs", "peps"],
    "ietf.org": ["www", "datatracker"],
    "ntp.org": ["0.pool", "1.pool", "2.pool"],
    "bbc.co.uk": ["www", "news", "static.files"],
    "openstreetmap.org": ["a.tile", "b.tile", "c.tile", "www"],
}


@contextmanager
def recording(path):
    with tempfile.TemporaryDirectory() as folder, Lab(Path(folder)) as lab:
        path.unlink(missing_ok=True)
        tcpdump = lab.outside.start(
            "tcpdump", "-Uni", "vb", "-Z", "root", "-w", path, "udp port 53"
        )
        wait_for(path.exists)
        yield lab
        time.sleep(2)
        stop(tcpdump)


def browse(lab, count):
    """Real `dig` look-ups from several clients, through a real Unbound."""
    lab.outside.run("ip", "address", "add", f"{RESOLVER}/24", "dev", "vb")
    for client in CLIENTS:
        lab.inside.run("ip", "address", "add", f"{client}/24", "dev", "va")
    lines = [
        f"interface: {RESOLVER}",
        "access-control: 10.53.0.0/24 allow",
        'local-zone: "." static',
    ]
    lines += ['username: ""', 'chroot: ""', 'pidfile: ""']
    for site in SITES:
        lines += [f'local-zone: "{site}." redirect', f'local-data: "{site}. A 192.0.2.1"']
    (lab.folder / "unbound.conf").write_text("\n".join(["server:", *lines]))
    lab.outside.start("unbound", "-d", "-c", lab.folder / "unbound.conf")
    wait_for(lambda: RESOLVER.encode() in lab.outside.is_listening(53))
    choices = random.Random(1)
    for _ in range(count):
        site = choices.choice(list(SITES))
        name = f"{choices.choice(SITES[site])}.{site}"
        client = choices.choice(CLIENTS)
        lab.inside.run("dig", "-b", client, f"@{RESOLVER}", name, "A", name, "AAAA")
        time.sleep(choices.expovariate(3))


def leak(send):
    secret = random.Random(2).randbytes(10_000)  # Random, since iodine compresses.
    assert send(secret) == secret


def main():
    with recording(HERE / "ordinary.pcap") as lab:
        browse(lab, 120)
    with recording(HERE / "iodine.pcap") as lab:
        leak(lab.start_iodine("t.example.com"))
    with recording(HERE / "dns2tcp.pcap") as lab:
        leak(lab.start_dns2tcp("d.example.net"))
    with tempfile.TemporaryDirectory() as folder:
        with recording(Path(folder, "demo.pcap")) as lab, ThreadPoolExecutor(1) as thread:
            browsing = thread.submit(browse, lab, 120)
            time.sleep(20)
            leak(lab.start_iodine("t.example.com"))
            browsing.result()
        DEMO_CAPTURE.write_bytes(lzma.compress(Path(folder, "demo.pcap").read_bytes()))


if __name__ == "__main__":
    main()
