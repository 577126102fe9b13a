"""Prints tables on standard output. No cell is ever interpreted as markup."""

from collections.abc import Iterable, Sequence

_MAX_RICH_ROWS = 200  # Larger tables bypass rich, which lays out only 1,500 rows a second.
_WIDEST_COLUMN = 40


def print_table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a table. A column whose title starts with `>` is right-aligned.

    Only the columns of names and addresses wrap onto further lines.
    """
    if len(rows := list(rows)) > _MAX_RICH_ROWS:
        _print_plainly(titles, rows)
        return
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for title in titles:
        table.add_column(
            title.removeprefix(">"),
            justify="right" if title.startswith(">") else "left",
            overflow="fold",
            no_wrap=title not in ("Domain", "Client", "Cover"),
        )
    for row in rows:
        table.add_row(*row)
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 1200  # Avoid wrapping, so that grep can find a whole name.
    console.print(table)


def _print_plainly(titles: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Print a large table quickly, without rich. An overlong cell misaligns only its own row."""
    rows = [[title.removeprefix(">") for title in titles], *rows]
    widths = [min(max(map(len, column)), _WIDEST_COLUMN) for column in zip(*rows, strict=True)]
    pads = [str.rjust if title.startswith(">") else str.ljust for title in titles]
    for row in rows:
        print(
            "  ".join(
                pad(c, width) for pad, c, width in zip(pads, row, widths, strict=True)
            ).rstrip()
        )
