"""An interface that comes and goes under the real daemon."""

import pytest

from tests.helpers.lab import QUERIES, Daemon, send, stop, wait_for, what_is_missing
from tests.helpers.traffic import tunnel

MISSING = what_is_missing("curl", "tcpreplay")
pytestmark = pytest.mark.skipif(bool(MISSING), reason=f"needs {MISSING}")


def test_an_interface_that_goes_down_vanishes_and_returns_is_captured_again(lab):
    daemon, packets = Daemon(lab), tunnel("example.com", 80)

    def up():
        lab.outside.run("ip", "link", "set", "vb", "up")
        lab.inside.run("ip", "link", "set", "va", "up")

    def make():
        lab.inside.run(*f"ip link add va type veth peer name vb netns {lab.outside.name}".split())
        up()

    def fetch_back():  # It keeps its index.
        lab.inside.run("ip", "link", "set", "vb", "netns", lab.outside.name)
        up()

    def is_up():
        return lab.outside.metrics()['dnsguard_source_up{source="vb"}']

    faults = (
        (lab.outside, "set vb down", "vb is down", up),
        (lab.inside, "set va down", "vb has no carrier", up),
        (lab.outside, "del vb", "vb is gone", make),
        (lab.outside, f"set vb netns {lab.inside.name}", "vb is gone", fetch_back),
    )
    for count, (host, change, said, mend) in enumerate(faults, 1):
        before = len(daemon.log())
        host.run("ip", "link", *change.split())
        wait_for(lambda: said in daemon.log()[before:] and not is_up())  # noqa: B023
        mend()
        wait_for(is_up)
        send(lab, [next(packets) for _ in range(20)])
        daemon.reaches(QUERIES, 20 * count)
        assert b"promiscuity 1" in lab.outside.run("ip", "-details", "link", "show", "vb").stdout
    assert wait_for(daemon.events)[0]["dns"]["question"]["registered_domain"] == "example.com"
    daemon.reaches("dnsguard_leak_bound_degraded", 1)
    assert stop(daemon.process) == 0
    assert daemon.log().count("vb is back") >= 4
