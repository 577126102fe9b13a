"""Renders the self-contained HTML report: the incidents, their evidence and the leak bounds."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import jinja2

from dnsguard import __version__
from dnsguard.core import formatting
from dnsguard.model.model import Draw
from dnsguard.outputs.ecs import Event
from dnsguard.render import incidents, model_text

MAX_INCIDENTS = 500  # Evidence is shown for this many. The table at the top lists every incident.


def report_page(
    events: Sequence[Event],
    draw: Draw,
    model: dict[str, Any],
    notes: Sequence[str],
    files: Sequence[str],
    unread: Mapping[str, str],
) -> str:
    """Return the report's HTML, with the incidents ordered by bytes charged, largest first.

    `events` holds each incident's last event, and `model` is the result of `model_facts.summary`.
    `unread` maps each file that was not read in full to the reason.
    """
    template = (Path(__file__).parents[1] / "data" / "report.html").read_text("utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {
        "size": formatting.bytes_text,
        "duration": formatting.duration_text,
        "moment": incidents.short_time_text,
        "descriptions": incidents.descriptions,
        "client_text": incidents.client_text,
        "total_text": incidents.total_text,
        "printable": incidents.printable,
        "sample_names": incidents.sample_names,
    }
    return environment.from_string(template).render(
        events=sorted(events, key=lambda event: -incidents.total_charged(event)),
        draw=draw,
        most=MAX_INCIDENTS,
        model=model,
        # The empty entry puts the section on leak bounds first.
        sections={"What can leak": []} | model_text.sections(model),
        notes=notes,
        files=files,
        unread=unread,
        version=__version__,
    )
