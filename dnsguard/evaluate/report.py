"""Present a comparison of detectors as JSON, as tables and as a plot."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from dnsguard.core.formatting import bytes_text, duration_text
from dnsguard.evaluate.comparison import AS_LEARNED, Comparison, Leak
from dnsguard.evaluate.thefts import Detection, TheftResult
from dnsguard.model.bounds import bounds_of
from dnsguard.render.tables import print_table


def attacker_rows(comparison: Comparison) -> list[dict[str, Any]]:
    """Return a row for each attack on dnsguard: the bytes moved a day, and the stated bound."""
    rows, plain_bound = [], (bounds_of(comparison.model).leak or 0) / comparison.windows_per_day
    for outcome in comparison.outcomes:
        attack, moved = outcome.attack, outcome.moved
        # Ramping works once a day. In the day's other windows the attacker gets the plain bound.
        in_other_windows = plain_bound if attack.pace == "ramp" else moved
        rows.append(
            {
                "cover": attack.cover.name,
                "encoding": attack.encoding.name,
                "pace": attack.pace,
                "queries": len(attack.times),
                "bytes_per_day": moved + (comparison.windows_per_day - 1) * in_other_windows,
                "bound_bytes_per_day": attack.cover.bound
                if attack.cover.bound < math.inf
                else None,
            }
        )
    return rows


def as_json(comparison: Comparison) -> dict[str, Any]:
    """Return the comparison as the object that `dnsguard evaluate --json` prints."""
    model = comparison.model
    return {
        "learning_hours": comparison.learning_hours,
        "test_hours": comparison.test_hours,
        "incidents_per_day": model.learning.incidents_per_day,
        "leak_bound_bytes_per_day": bounds_of(model).leak,
        "eda_gain_under_cover": {r.view.name: r.net_gain for r in model.rules if r.net_gain},
        "detectors": [asdict(point) for point in comparison.table],
        "curves": [asdict(point) for point in comparison.curves],
        "attackers": attacker_rows(comparison),
        "thefts": [asdict(theft) for theft in comparison.thefts],
    }


def _leak_text(leak: Leak) -> str:
    return (">" if leak.is_at_limit else "") + bytes_text(leak.bytes_per_day)


def print_tables(comparison: Comparison) -> None:
    """Print the tables of the detectors, of the attackers against dnsguard, and of the thefts."""
    facts = as_json(comparison)
    print(
        f"Learned on {comparison.learning_hours:.0f} h and tested on {comparison.test_hours:.0f} h,"
        f" with a budget of {facts['incidents_per_day']:g} false incidents a day.\n\n"
        "Each detector against its best attacker, through the attacker's own domain:\n"
    )
    print_table(
        ("Detector", ">False\na day", ">Leak\na day", "By", ">By new\nnames", ">Exempt\ndomains"),
        [
            (
                *(point.detector, f"{point.false_incidents_per_day:.1f}", _leak_text(point.leak)),
                *(
                    point.leak.attacker,
                    _leak_text(point.leak_by_new_names),
                    f"{point.exempt_domains:,}",
                ),
            )
            for point in comparison.table
        ],
    )
    print(
        "\n> is an attacker who was not stopped at one query a second, the most tried.\n"
        "An exempt domain leaks without limit. Below the first row, each threshold was\n"
        "tuned on the test itself, within the same number of false incidents.\n\n"
        "Each attacker against dnsguard as learned, at its best pace:\n"
    )
    best: dict[tuple[str, str, bool], dict[str, Any]] = {}
    for row in sorted(facts["attackers"], key=lambda row: row["bytes_per_day"]):
        is_ramp = row["pace"] == "ramp"
        best[row["cover"], "" if is_ramp else row["encoding"], is_ramp] = row
    print_table(
        ("Cover", "Encoding", "Pace", ">Moved", ">Bound"),
        [
            (
                *(row["cover"], row["encoding"], row["pace"], bytes_text(row["bytes_per_day"])),
                bytes_text(row["bound_bytes_per_day"]) if row["bound_bytes_per_day"] else "none",
            )
            for row in facts["attackers"]
            if row in best.values()
        ],
    )
    over = [
        r for r in facts["attackers"] if r["bytes_per_day"] > (r["bound_bytes_per_day"] or math.inf)
    ]
    print(f"\nAttackers who moved more than their bound: {len(over)} of {len(facts['attackers'])}.")
    _print_thefts(comparison.thefts)


def _detection_cells(detection: Detection) -> tuple[str, str, str]:
    seconds, payload = detection.seconds_until_detection, detection.payload_bytes_until_detection
    if seconds is None or payload is None:
        return "0%", "", ""
    percent = 100 * detection.incident_probability
    shown = percent if percent == 100 else min(max(percent, 1), 99)  # 100% means certain.
    return f"{shown:.0f}%", duration_text(round(seconds)), bytes_text(payload)


def _print_thefts(thefts: Sequence[TheftResult]) -> None:
    """Print how surely and how soon each theft is caught, by the starter and the trained model."""
    titles = ("Family", "Activity", ">Payload", ">Charged", ">Incident", ">After", ">Lost")
    for title, detections in (
        ("the untrained starter", [theft.untrained for theft in thefts]),
        ("the trained model", [theft.trained for theft in thefts]),
    ):
        print(f"\nMalware and small thefts against {title}:\n")
        rows = [
            (
                *(theft.family, theft.activity, bytes_text(theft.payload_bytes)),
                *(bytes_text(theft.charged_bytes), *_detection_cells(detection)),
            )
            for theft, detection in zip(thefts, detections, strict=True)
        ]
        print_table(titles, rows)
    print(
        "\nIncident is the chance of one. After and Lost are the mean time and payload\n"
        "until it opens, counted to the end of that 20-second window."
    )


def save_plot(comparison: Comparison, path: Path) -> None:
    """Plot each detector's leak against its false incidents, and save the image at `path`."""
    from matplotlib.figure import Figure

    figure = Figure((10, 4.2), layout="constrained")
    titles = {
        "leak": "Each one's best attacker",
        "leak_by_new_names": "Only data spelled in new names",
    }
    panels = figure.subplots(1, 2, sharey=True)
    for axes, (column, title) in zip(panels, titles.items(), strict=True):
        for name, marker in zip(
            (point.detector for point in comparison.table), "*oDsv^PX", strict=False
        ):
            pairs = sorted(
                (point.false_incidents_per_day, -getattr(point, column).bytes_per_day)
                for point in comparison.curves
                if point.detector == name
            )
            rates, leaks = zip(*((rate, -leak) for rate, leak in pairs), strict=True)
            style = {"markersize": 14, "zorder": 3, "lw": 0} if name == AS_LEARNED else {}
            axes.plot(rates, leaks, marker=marker, label=name, **style)
        axes.set(title=title, xlabel="False incidents a day, on held-out traffic", yscale="log")
        axes.grid(alpha=0.3)
    panels[0].set_ylabel("Bytes leaked a day (at most one query a second)")
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
    figure.savefig(path, dpi=110)
