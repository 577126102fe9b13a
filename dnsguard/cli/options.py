"""The arguments and options that commands share."""

from pathlib import Path

import click

inputs = click.argument("names", metavar="INPUT...", nargs=-1, required=True)
config = click.option(
    "--config", "config_file", type=Path, metavar="FILE", help="The configuration, in YAML."
)
state = click.option("--state", type=Path, metavar="DIR", help="The state directory.")
seed = click.option(
    "--seed", type=int, metavar="N", help="Draw from this seed, so that a run repeats."
)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON, an object a line.")
