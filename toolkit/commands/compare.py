"""`edge8 compare`."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from edge8.calibration.data.options import DataOptions
from edge8.commands.budget import MaxDrop, MaxFlash, MaxRam, MinAgreement, MinSqnr, read_budget
from edge8.commands.options import Classes, Data, Labels, Task, with_data_options


@with_data_options
def compare(
    float_file: Annotated[Path, typer.Argument(metavar="FLOAT", help="The float model's file.")],
    files: Annotated[
        list[Path], typer.Argument(metavar="FILE...", help="ONNX or TFLite files, from any tool.")
    ],
    data: Data,
    options: DataOptions,
    labels: Labels = None,
    task: Task = None,
    classes: Classes = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write report.html, .json and .md here.")
    ] = None,
    min_sqnr: MinSqnr = None,
    min_agreement: MinAgreement = None,
    max_drop: MaxDrop = None,
    max_ram: MaxRam = None,
    max_flash: MaxFlash = None,
) -> None:
    """Measure files against their float model, and show where they go wrong.

    Exits with status 3 if a file is poor, unproven or collapsed, or misses the budget.
    """
    budget = read_budget(min_sqnr, min_agreement, max_drop, max_ram, max_flash)
    from edge8 import comparison

    command = shlex.join(["edge8", *sys.argv[1:]])
    report = comparison.compare(
        float_file,
        files,
        data,
        labels=labels,
        task=task,
        classes=classes,
        budget=budget,
        options=options,
        out=out,
        command=command,
    )
    typer.echo(str(report))
    if out is not None:
        typer.echo(f"Report: {out / 'report.html'}")
    raise typer.Exit(report.exit_status)
