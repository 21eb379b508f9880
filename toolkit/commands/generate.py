"""`edge8 generate`."""

from pathlib import Path
from typing import Annotated

import typer


def generate(
    bundle: Annotated[
        Path,
        typer.Argument(metavar="BUNDLE", help="A .litertlm file, or onnxruntime-genai's folder."),
    ],
    prompt: Annotated[str, typer.Argument(metavar="PROMPT")],
    max_tokens: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="The longest reply.")
    ] = None,
    threads: Annotated[int, typer.Option(metavar="N", min=1, help="Threads for the runner.")] = 1,
) -> None:
    """Print a language model's reply to a prompt."""
    from edge8 import generation
    from edge8.reports.render.terminal import printable

    for piece in generation.generate(bundle, prompt, max_tokens=max_tokens, threads=threads):
        typer.echo("\n".join(map(printable, piece.split("\n"))), nl=False)
    typer.echo()
