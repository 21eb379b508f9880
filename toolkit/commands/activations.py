"""`edge8 activations`."""

from pathlib import Path
from typing import Annotated

import typer

from edge8.commands.options import OutFolder
from edge8.commands.quantize import Targets


def activations(
    target: Targets = None,
    activation: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="May be repeated. [default: all]")
    ] = None,
    seeds: Annotated[
        int, typer.Option(min=1, metavar="N", help="How many networks to train with each.")
    ] = 3,
    out: OutFolder = Path("out"),
) -> None:
    """Measure what each activation costs in int8: error, ops, time and accuracy."""
    from edge8.study import PAGE, study_activations

    study = study_activations(target or (), activation or (), seeds=seeds, out=out)
    typer.echo(f"{study}\n\nPage: {out / PAGE}")
    raise typer.Exit(0 if study.ok else 1)
