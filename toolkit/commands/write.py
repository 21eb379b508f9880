"""`edge8 write`."""

from pathlib import Path
from typing import Annotated

import typer

from edge8.commands.options import OutFolder


def write(
    plan: Annotated[Path, typer.Argument(metavar="PLAN", help="A .plan.json from --save-plan.")],
    out: OutFolder = Path("out"),
) -> None:
    """Write a file again from its saved plan, with no data and no calibration."""
    from edge8 import rebuilding

    typer.echo(f"Wrote {rebuilding.write(plan, out)}.")
