"""Each folder in `captures/` is a case: an input, and the incidents that it must open."""

import functools
from pathlib import Path

import pytest
import yaml

from tests.helpers.support import json_lines

CASES = sorted(Path(__file__).with_name("captures").iterdir())


def field(event, path):
    return functools.reduce(lambda value, name: (value or {}).get(name), path.split("."), event)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_capture(case):
    expected = yaml.safe_load((case / "expect.yaml").read_text())
    events = json_lines("replay", case / expected["input"], "--seed", 1)
    for check in expected["incidents"]:
        where = check.get("where", {}).items()
        matching = [event for event in events if all(field(event, k) == v for k, v in where)]
        assert len({field(event, "dnsguard.incident.id") for event in matching}) == check["count"]
