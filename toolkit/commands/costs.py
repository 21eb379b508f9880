"""`edge8 costs`."""

from pathlib import Path
from typing import Annotated

import typer

from edge8.commands.profile import On, Python
from edge8.commands.quantize import Targets
from edge8.reports.render.terminal import printable


def costs(
    target: Targets = None,
    on: On = None,
    python: Python = None,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The file to write.")] = Path(
        "costs.json"
    ),
) -> None:
    """Time the usual kernels on a processor, so that quantize --costs can plan for it."""
    from edge8 import costing

    found = costing.costs(target or (), on=on, python=python, out=out)
    typer.echo("\n".join(map(printable, f"{found}\nWrote {out}.".splitlines())))
