"""No slip in the configuration puts the webhook, its headers or a NATS password in a message."""

import re
import signal
import traceback
from dataclasses import replace

import pytest

from dnsguard.config import Fleet, load_config
from dnsguard.errors import InputError
from dnsguard.fleet.connection import probe
from tests.helpers.lab import wait_for

# Each part of a secret has a Z in it, and no message has one of its own.
HOOK, SERVER = "https://hookZ.test/pathZ?keyZ=tokenZ", "nats://north:passZ@127.0.0.1:4222"
BLOCK = f"""\
allowances:
  - suffix: a.com
    bytes_per_day: 5 kB
    reason: Ours
roles:
  lab: [10.0.0.1]
timezone: UTC
outputs:
  file: /var/log/events
  webhook: {HOOK}
  syslog: /dev/log
  webhook_headers:
    X-Z: Bearer tokenZ
    Z-Key: "keyZ"
metrics: "127.0.0.1:9853"
fleet:
  spool: /var/spool
  server: {SERVER}
  sensor: north
"""
FLOW = f"""\
resolvers: [10.0.0.53]
outputs: {{file: '/e', webhook: "{HOOK}", webhook_headers: {{X-Z: Bearer tokenZ}}}}
follow: [dns.log]
fleet: {{spool: /s, server: {SERVER}}}
"""


def all_that_can_be_shown(tmp_path, text):
    """The refusal, or else the values that later messages may quote."""
    (tmp_path / "config").write_text(text)
    try:
        config = load_config(tmp_path / "config")
    except InputError as error:
        return "".join(traceback.format_exception(error, limit=0)).replace(str(tmp_path), "")
    outputs = replace(config.outputs, webhook=None, webhook_headers={})
    server = config.fleet.redacted_servers()
    return repr(replace(config, outputs=outputs, fleet=replace(config.fleet, server=server)))


def slips_of_a_character(text):
    for at in (found.start() for found in re.finditer(r"\W|(?<=\W)\w", text)):
        yield text[:at] + text[at + 1 :]
        if text[at] in " \n:," or text[at - 1] in " \n{":
            yield from (text[:at] + extra + text[at:] for extra in " \t\n\"':,{[*&!|#-")


def slips_of_a_line(text):
    lines = text.splitlines(keepends=True)
    for number, line in enumerate(lines):
        rest = lines[:number] + lines[number + 1 :]
        yield "".join(rest)
        if "Z" not in line:
            continue
        key, value = line.strip().split(": ", 1)
        for form in (f"{key}: {value}", f"{key}:{value}", f"{key} = {value}", value):
            for at in range(len(lines)):
                for indent in range(0, 7, 2):
                    # A bare line that continues a reason cannot be told from the operator's prose.
                    if not (indent > 4 and "reason" in rest[at - 1]):
                        yield "".join([*rest[:at], " " * indent + form + "\n", *rest[at:]])


@pytest.mark.parametrize("text", [BLOCK, FLOW], ids=["block", "flow"])
@pytest.mark.parametrize("slips", [slips_of_a_character, slips_of_a_line])
def test_no_single_slip_shows_a_secret(tmp_path, text, slips):
    assert all_that_can_be_shown(tmp_path, text).startswith("Config(")
    shown = {all_that_can_be_shown(tmp_path, slip): slip for slip in set(slips(text))}
    assert len(shown) > 10
    assert {said: slip for said, slip in shown.items() if "Z" in said} == {}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"outputs:\n  webhook: '{HOOK}\n", "not valid YAML at line 3.*begins on line 2"),
        (f"outputs:\n  webhook: [{HOOK[:20]}]", "'outputs.webhook' is wrong on line 2.*string"),
        (f"outputs: {HOOK}", "'outputs' on line 1"),
        (f"outputs:\n  webhok: {HOOK}", "unknown key 'outputs.webhok' on line 2"),
        (f"outputs:\n  {HOOK}: true", "unknown key on line 2"),
        (f"outputs:\n  file: {HOOK}", "'file' on line 2"),
        (f"allowances: a.yaml\n  webhook:{HOOK}", "'allowances' on line 1 runs on"),
        (f"allowances:\n- reason: Ours\n    webhook:{HOOK}", "'reason' on line 2 runs on"),
        ("allowances:\n- reason: Ours\n    X-Z:Bearer tokenZ", "'reason' on line 2 runs on"),
        (f"outputs:\n  webhook: &a {HOOK}\ntimezone: *a", "'timezone'"),
        ("outputs:\n  webhook: {{ tokenZ }}", "a key has no value on line 2"),
        ("outputs:\n  webhook_headers: 'X-Z: tokenZ'", "'outputs.webhook_headers' is wrong"),
        ("outputs:\n  webhook_headers: [X-Z: tokenZ]", "'outputs.webhook_headers' is wrong"),
        ("outputs:\n  webhook_headers: {X-Z: 314159}", "is wrong on line 2. Input.*string"),
        ("outputs:\n  webhook_headers: {X-Z: a, X-Z: b}", "a key is set again on line 2"),
        *(
            (f"outputs:\n  webhook_headers:\n    X-Z: {start}tokenZ", "not valid YAML")
            for start in ("*", "!tagZ ", "@", "%", "`", "!!int ", "!!bool ", "!!timestamp ", '"\\q')
        ),
        *(
            (f"fleet:\n  server: {address}", "the NATS server must be")
            for address in (
                *("nats://north:paZ,ssZ@host", "nats://north:paZ/ssZ@host", "north:passZ"),
                *("nats://north:paZ #ssZ@host", "nats://host\n    tokenZ", "nats://[passZ]@"),
            )
        ),
    ],
)
def test_a_slip_is_placed_but_not_quoted(tmp_path, text, message):
    said = all_that_can_be_shown(tmp_path, text)
    assert not re.search("Z|314159", said)
    assert re.search(message, said)


def test_long_values_may_still_take_several_lines(tmp_path):
    (tmp_path / "config").write_text(
        "allowances:\n- {suffix: a.com, bytes_per_day: 1, reason: 'Ticket: see\n  https://a.test'}\n"
        f"outputs:\n  webhook: >-\n    {HOOK}\n  webhook_headers:\n    Referer: a\n      {HOOK}\n"
        f"fleet:\n  server: {SERVER},\n    {SERVER}\n"
    )
    config = load_config(tmp_path / "config")
    assert (config.outputs.webhook, config.fleet.servers()) == (HOOK, [SERVER] * 2)


@pytest.mark.parametrize("password", ["north:passZ", "~passZ", "passZ" * 60])
def test_a_password_in_place_of_its_file_is_not_shown(password):
    with pytest.raises(InputError, match=r"^[^Z]*path of a file[^Z]*$"):
        probe(Fleet("nats://127.0.0.1:1", credentials=password))


def test_a_slip_on_a_reload_stays_out_of_the_log(following):
    following.start().config.write_text(f"outputs:\n  webhook: {HOOK}: x")
    following.process.send_signal(signal.SIGHUP)
    wait_for(lambda: "The old configuration stays active" in following.log())
    assert not re.search("(hook|path|key|token)Z", following.log())
