"""What the unit and Debian's AppArmor profiles let through."""

import re
import shutil
import stat
import subprocess
from pathlib import Path

import pytest

from tests.helpers.receivers import UNPACKED
from tests.helpers.support import ROOT
from tests.helpers.traffic import tunnel

APPARMOR_PARSER = shutil.which("apparmor_parser", path=f"{UNPACKED}/sbin:{UNPACKED}/usr/sbin")


def settings_of(unit):
    return dict(re.findall(r"^(\w+)=(.*)", (ROOT / "systemd" / unit).read_text(), re.MULTILINE))


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_the_journal_has_no_rate_limit_that_the_service_could_reach():
    interval = settings_of("dnsguard.service")["LogRateLimitIntervalSec"]
    parsed = subprocess.check_output(["systemd-analyze", "timespan", interval], text=True)
    microseconds = int(re.search(r"[uμ]s: (\d+)", parsed)[1])
    assert 0 < microseconds <= 1000  # systemd takes 0 for "not set". The burst is 10,000 lines.


def test_the_services_group_can_read_the_events_but_not_the_state(following):
    unit, events = settings_of("dnsguard.service"), following.folder / "events.json"
    assert "DynamicUser" not in unit  # It moves the folder into /var/log/private, which is root's.
    assert re.search(rf"^useradd .* {unit['User']}$", (ROOT / "docs/install.md").read_text(), re.M)
    assert int(unit["LogsDirectoryMode"], 8) & 0o077 == 0o050
    following.configure(outputs={"file": str(events)})
    following.start(umask=int(unit["UMask"], 8)).send(tunnel("a.com", 80))
    following.stop()
    assert stat.S_IMODE(events.stat().st_mode) == 0o640
    assert not [path for path in following.state.rglob("*") if path.stat().st_mode & 0o077]


def modes_allowed(folder, profile, path):
    """By AppArmor's own parser, which needs no support from the kernel to compile a profile."""
    options = "--skip-kernel-load", "--skip-cache", "--config-file=/dev/null", f"--base={folder}"
    compiled, listed = (
        subprocess.run(
            [APPARMOR_PARSER, *options, option, folder / profile],
            **{"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "check": True},
        ).stdout
        for option in ("--dump=rule-exprs", "--debug")
    )
    expressions = dict(re.findall(r"^aare: (.*?) +-> +(.*)", compiled, re.MULTILINE))
    rules = re.findall(r"Mode:\s+\w*:(\w*)\s+Name:\s+\((.*)\)", re.sub("//+", "/", listed))
    return {m for modes, glob in rules if re.fullmatch(expressions[glob], path) for m in modes}


@pytest.mark.parametrize("profile", ["usr.sbin.named", "usr.sbin.unbound"])
def test_the_shipped_rule_lets_a_confined_resolver_reach_the_dnstap_socket(tmp_path, profile):
    if not APPARMOR_PARSER or not (installed := Path("/etc/apparmor.d", profile)).exists():
        pytest.skip("needs `scripts/setup lab`")
    folder = shutil.copytree(UNPACKED / "etc" / "apparmor.d", tmp_path / "apparmor.d")
    shutil.copy(installed, folder)
    for unit in ("dnsguard.service", "dnsguard-forward.service"):
        socket = f"/run/{settings_of(unit)['RuntimeDirectory']}/dnstap.sock"
        (folder / "local" / profile).write_text("")
        assert not modes_allowed(folder, profile, socket)
        shutil.copy(ROOT / "configs" / "dnstap.apparmor", folder / "local" / profile)
        assert modes_allowed(folder, profile, socket) >= {"r", "w"}
