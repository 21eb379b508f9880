"""The command line: joins the commands, draws progress, and turns faults into messages."""

import gc
import os
import signal
import sys
from contextlib import ExitStack, suppress
from importlib import metadata
from typing import Annotated

import typer

from edge8.commands.activations import activations
from edge8.commands.compare import compare
from edge8.commands.costs import costs
from edge8.commands.demo import demo
from edge8.commands.export import export
from edge8.commands.generate import generate
from edge8.commands.inspect import inspect
from edge8.commands.profile import profile
from edge8.commands.quantize import quantize
from edge8.commands.targets import targets
from edge8.commands.write import write
from edge8.exporters import progress
from edge8.exporters.errors import Edge8Error, shortage

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    help="Quantise networks to int8 ONNX and TFLite files, and measure them.\n\n"
    "Add --debug to any command to see a fault's traceback.",
)
for command in (
    quantize,
    generate,
    write,
    export,
    compare,
    inspect,
    profile,
    costs,
    activations,
    targets,
    demo,
):
    app.command()(command)


def show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"edge8 {metadata.version('edge8')}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[
        bool, typer.Option("--version", callback=show_version, help="Show the version.")
    ] = False,
) -> None:
    pass


class ProgressBar(ExitStack):
    """One bar at a time on a terminal; elsewhere, a line for each step."""

    step = ""

    def __call__(self, step: str, done: int, total: int) -> None:
        if step != self.step or not done:
            self.close()
            self.step = step
            self.bar = self.enter_context(
                typer.progressbar(length=total, label=step, file=sys.stderr)
            )
        self.bar.update(done - self.bar.pos)
        if done >= total:
            self.close()


def main() -> None:
    arguments = [argument for argument in sys.argv[1:] if argument != "--debug"]
    # The libraries make a million objects that live to the end, and start threads that only spin.
    gc.set_threshold(200_000)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Leave as on Ctrl-C, so that temporary files are removed.
    with suppress(ValueError):
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with ProgressBar() as bar:
            progress.listener.set(bar)
            app(arguments, prog_name="edge8")
    except Exception as fault:
        if "--debug" in sys.argv:
            raise
        fault = shortage(fault) or fault
        expected = isinstance(fault, Edge8Error | OSError)
        hint = f"{type(fault).__name__}: {fault}. This is edge8's fault; --debug shows where."
        typer.echo(f"error: {fault if expected else hint}", err=True)
        sys.exit(1)
