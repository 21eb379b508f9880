"""`edge8 quantize`."""

import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from edge8.calibration.data.options import DataOptions
from edge8.commands.budget import MaxDrop, MaxFlash, MaxRam, MinAgreement, MinSqnr, read_budget
from edge8.commands.options import (
    Classes,
    Data,
    Labels,
    Model,
    OutFolder,
    Task,
    Validate,
    Weights,
    with_data_options,
)
from edge8.commands.profile import BenchmarkModel, On, Python
from edge8.exporters.targets.catalogue import DEFAULT_TARGETS

if TYPE_CHECKING:
    from edge8.result import Result

Targets = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME", help=f"See `edge8 targets`. [default: {' and '.join(DEFAULT_TARGETS)}]"
    ),
]


@with_data_options
def quantize(
    model: Model,
    data: Data,
    options: DataOptions,
    validate: Validate = None,
    labels: Labels = None,
    task: Task = None,
    classes: Classes = None,
    target: Targets = None,
    out: OutFolder = Path("out"),
    weights: Weights = None,
    io: Annotated[
        Literal["float", "int8", "uint8", "int16"],
        typer.Option(help="The type of the inputs and outputs. uint8 takes raw pixels."),
    ] = "float",
    effort: Annotated[
        Literal["fast", "default", "thorough"], typer.Option(help="Time to spend on accuracy.")
    ] = "default",
    train_steps: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Train for so many steps.")
    ] = None,
    swap_activations: Annotated[
        bool,
        typer.Option("--swap-activations", help="Use activations that the target runs for less."),
    ] = False,
    precision: Annotated[
        Literal["auto", "int8"], typer.Option(help="int8 forbids widening any layer.")
    ] = "auto",
    weight_bits: Annotated[
        Literal["8", "4"], typer.Option(help="4 halves the linear layers' weights.")
    ] = "8",
    context: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="A language model's most tokens. [default: 1024]"),
    ] = None,
    keep_float: Annotated[
        list[str] | None,
        typer.Option(metavar="PATTERN", help="Widen these layers, by module path or node name."),
    ] = None,
    min_sqnr: MinSqnr = None,
    min_agreement: MinAgreement = None,
    max_drop: MaxDrop = None,
    max_ram: MaxRam = None,
    max_flash: MaxFlash = None,
    macs: Annotated[
        int | None, typer.Option(metavar="N", help="The Ethos-U's number of MACs.")
    ] = None,
    memory_mode: Annotated[
        str | None, typer.Option(metavar="NAME", help="Vela's memory mode, such as Sram_Only.")
    ] = None,
    cpu: Annotated[
        str | None, typer.Option(metavar="NAME", help="The Cortex-M: M4, M7, M33, M55 or M85.")
    ] = None,
    costs: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Plan with a table from edge8 costs.")
    ] = None,
    on: On = None,
    python: Python = None,
    benchmark_model: BenchmarkModel = None,
    delegate: Annotated[
        str | None, typer.Option(metavar="LIB", help="With --on: a TFLite delegate on the device.")
    ] = None,
    data_labels: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Labels of --data, for --max-drop.")
    ] = None,
    assume_vnni: Annotated[
        bool, typer.Option("--assume-vnni", help="The ONNX file never runs on x86 without VNNI.")
    ] = False,
    save_plan: Annotated[
        bool, typer.Option("--save-plan", help="Save each plan beside its file, for edge8 write.")
    ] = False,
    seed: Annotated[int, typer.Option(metavar="N", min=0, help="Seeds the probes.")] = 0,
    device: Annotated[
        str, typer.Option(metavar="NAME", help="Where torch runs: cpu, cuda.")
    ] = "cpu",
) -> None:
    """Write int8 files, and a report on their accuracy and speed.

    Exits with status 3 if a file is poor, unproven or collapsed, or misses the budget.
    """
    budget = read_budget(min_sqnr, min_agreement, max_drop, max_ram, max_flash)
    from edge8 import quantization
    from edge8.deployment import Hardware

    result = quantization.quantize(
        model,
        data,
        target or (),
        validate=validate,
        labels=labels,
        task=task,
        classes=classes,
        data_labels=data_labels,
        weights=weights,
        options=options,
        budget=budget,
        keep_float=keep_float or (),
        precision=precision,
        weight_bits=4 if weight_bits == "4" else 8,
        context=context,
        effort=effort,
        train_steps=train_steps,
        swap_activations=swap_activations,
        io=io,
        hardware=Hardware(macs, memory_mode, on, python, benchmark_model, delegate, cpu, costs),
        assume_vnni=assume_vnni,
        seed=seed,
        device=device,
        out=out,
        save_plans=save_plan,
        command=shlex.join(["edge8", *sys.argv[1:]]),
    )
    finish(result, out)


def finish(result: Result, out: Path) -> None:
    typer.echo(f"{result.report}\nReport: {out / 'report.html'}")
    raise typer.Exit(result.report.exit_status)
