"""The arguments and options that commands share."""

import importlib.util
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from dnsguard.errors import InputError

inputs = click.argument("names", metavar="INPUT...", nargs=-1, required=True)
config = click.option(
    "--config", "config_file", type=Path, metavar="FILE", help="The configuration, in YAML."
)
state = click.option("--state", type=Path, metavar="DIR", help="The state directory.")
seed = click.option(
    "--seed", type=int, metavar="N", help="Draw from this seed, as an earlier run did."
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON, an object a line.")


def plot(default: str) -> Callable[[Any], Any]:
    """Return the --plot option, with `default` as its file name."""
    return click.option(
        "--plot", type=Path, default=default, show_default=True, metavar="FILE", help="The plot."
    )


def need_extra(extra: str, *modules: str) -> None:
    """Raise InputError, with the command that installs `extra`, if any of `modules` is missing."""
    if not all(map(importlib.util.find_spec, modules)):
        # This interpreter's own pip finds the installed dnsguard, wherever it was installed from.
        command = f"{shlex.quote(sys.executable)} -m pip install 'dnsguard[{extra}]'"
        raise InputError(f"This needs the extra `{extra}`. Run: {command}")


def check_plotting(path: Path, *other_modules: str) -> None:
    """Raise InputError, before any long work, if a library is missing or the plot's path is bad."""
    need_extra("eval", "matplotlib", *other_modules)
    if path.suffix.lower() not in (".png", ".svg", ".pdf") or not path.parent.is_dir():
        raise InputError(
            f"Cannot write {path}. Give --plot a png, svg or pdf in a folder that exists."
        )
