"""The arguments and options that commands share."""

from pathlib import Path
from typing import Annotated

import typer

InputNames = Annotated[
    list[str],
    typer.Argument(metavar="INPUT...", help="Captures or Zeek logs: files, folders, pipes or -."),
]
ConfigFile = Annotated[
    Path | None, typer.Option("--config", metavar="FILE", help="The configuration, in YAML.")
]
StateFolder = Annotated[
    Path | None, typer.Option("--state", metavar="DIR", help="The state directory.")
]
Seed = Annotated[
    int | None, typer.Option(metavar="N", help="Draw from this seed, so that a run repeats.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON lines.")]
