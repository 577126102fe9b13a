"""One HTML page that needs nothing else: the incidents, their evidence and the bounds."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from dnsguard import __version__
from dnsguard.outputs import incidents, summary_text, text
from dnsguard.outputs.events import Event

MOST_INCIDENTS = 500  # With evidence. The table at the top lists all.


def report_page(events: Sequence[Event], model: dict[str, Any], notes: Sequence[str]) -> str:
    """`events` has each incident's last one."""
    template = (Path(__file__).parents[1] / "data" / "report.html").read_text("utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {
        "size": text.bytes_text,
        "duration": text.duration_text,
        "moment": incidents.moment_text,
        "descriptions": incidents.descriptions,
        "client_text": incidents.client_text,
        "sample_names": incidents.sample_names,
    }
    return environment.from_string(template).render(
        events=sorted(events, key=lambda event: -_charged(event)),
        charged=_charged,
        most=MOST_INCIDENTS,
        model=model,
        sections={"What can leak": []} | summary_text.sections(model),  # That one first.
        notes=notes,
        version=__version__,
    )


def _charged(event: Event) -> float:
    own = event["dnsguard"]
    return float(own["evidence"].get("bytes_charged", {}).get("total", own["features"]["bytes"]))
