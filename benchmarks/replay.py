"""`python -m benchmarks.replay LOGS`: whole-process times on one day, beside other DNS parsers."""

import compileall
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import dnsguard
from benchmarks.campus import DNSGUARD, Targets, as_pcap, hourly_logs

ROUNDS = 3
OTHER_PARSERS = (
    "bittorrent-dht dcerpc dhcp dnp3 enip ftp http http2 ike imap krb5 modbus mqtt nfs ntp pgsql "
    "quic rdp rfb sip smb smtp snmp ssh telnet tftp tls"
)


def timed(command):
    start = time.perf_counter()
    done = subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        check=True,
    )
    return time.perf_counter() - start, done.stderr.decode()


def suricata(pcap, mode):
    settings = Path(__file__).with_name("suricata.yaml")
    off = [f"--set=app-layer.protocols.{name}.enabled=no" for name in OTHER_PARSERS.split()]
    options = ["--runmode", mode, "--disable-detection", "-k", "none", "-l", pcap.parent]
    return ["suricata", "-c", settings, "-r", pcap, *options, *off]


def main(logs):
    compileall.compile_dir(Path(dnsguard.__file__).parent, quiet=1)  # As an install does.
    with tempfile.TemporaryDirectory() as folder:
        pcap, state = as_pcap([logs], Path(folder, "day.pcap")), Path(folder, "state")
        _, closing = timed([DNSGUARD, "replay", pcap])
        count = re.search(r"([\d,]+) records read", closing)[1].replace(",", "")
        timed([DNSGUARD, "train", *hourly_logs(logs)[:18], "--state", state])
        commands = {
            "suricata, autofp": suricata(pcap, "autofp"),
            "suricata, single": suricata(pcap, "single"),
            "dnstop": ["dnstop", pcap],
            "tcpdump filter": ["tcpdump", "-r", pcap, "-Zroot", "-w/dev/null", "udp dst port 53"],
            "replay --json": [DNSGUARD, "replay", pcap, "--json"],
            "replay --json --state": [DNSGUARD, "replay", pcap, "--json", "--state", state],
            "replay, the logs": [DNSGUARD, "replay", logs, "--json"],
        }
        runs = {name: [] for name in commands}
        for _ in range(ROUNDS):
            for name, command in commands.items():
                runs[name].append(timed(command)[0])
                if name.startswith("suricata"):
                    parsed = re.search(
                        r"tx\.dns_udp .* (\d+)", Path(folder, "stats.log").read_text()
                    )[1]
                    if parsed != count:
                        sys.exit(
                            f"Suricata parsed {parsed} of {count} queries, so its time is void."
                        )

    seconds = {name: statistics.median(times) for name, times in runs.items()}
    print(f"{int(count):,} queries, all counted by Suricata. The median of {ROUNDS} runs:")
    for name, median in seconds.items():
        print(f"  {name:24}{median:7.2f} s")
    targets = Targets()
    ratio = seconds["dnstop"] / seconds["replay --json"]
    targets.check(f"replay --json: {ratio:.1f} times dnstop", 2, ratio >= 2)
    for name in ("replay --json", "replay --json --state"):
        ratio = min(seconds["suricata, autofp"], seconds["suricata, single"]) / seconds[name]
        targets.check(f"{name}: {ratio:.1f} times Suricata", 10, ratio >= 10)
    targets.exit()


if __name__ == "__main__":
    main(sys.argv[1])
