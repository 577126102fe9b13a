"""The result of an experiment: rows for a table, a note, and a plot."""

import textwrap
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dnsguard.render.tables import print_table


@dataclass(frozen=True)
class Result:
    title: str
    rows: list[dict[str, Any]]
    note: str
    draw: Callable[[Any], None]  # Draws the plot on a matplotlib figure.

    def print(self) -> None:
        print(f"{self.title}\n")
        print_rows(self.rows)
        print(f"\n{textwrap.fill(self.note, 79)}")

    def save_plot(self, path: Path) -> None:
        from matplotlib.figure import Figure

        figure = Figure((9, 4), layout="constrained")
        self.draw(figure)
        figure.suptitle(self.title)
        figure.savefig(path, dpi=110)


def print_rows(rows: list[dict[str, Any]]) -> None:
    titles = [">" + key.replace("_", "\n") for key in rows[0]]
    print_table(titles, [list(map(_cell, row.values())) for row in rows])


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
    return "-" if value is None else str(value)


def draw_lines(axes: Any, rows: list[dict[str, Any]], x: str, columns: list[str]) -> None:
    """Plot each of `columns` against the column `x`. Published values get dashed lines."""
    for column in columns:
        if known := [(row[x], row[column]) for row in rows if row[column] is not None]:
            style = "--" if "paper" in column else "-"
            axes.plot(*zip(*known, strict=True), style, marker="o", label=column.replace("_", " "))
    axes.set_xlabel(x)
    axes.grid(alpha=0.3)
    axes.legend()
