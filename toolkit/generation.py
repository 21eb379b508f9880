"""`edge8.generate`: a reply from a language model's bundle, on its own runner."""

from collections.abc import Iterator
from pathlib import Path

from edge8.exporters.errors import Edge8Error, blamed_on
from edge8.exporters.runtimes.generators import open_bundle
from edge8.output import PathLike


def generate(
    bundle: PathLike, prompt: str, *, max_tokens: int | None = None, threads: int = 1
) -> Iterator[str]:
    """The likeliest reply, piece by piece, until it ends or the context is full."""
    if not prompt.strip():
        raise Edge8Error("the prompt is empty. Give some text.")
    generator = open_bundle(Path(bundle), threads)
    with blamed_on(bundle, "its runner failed"):
        yield from generator.reply(prompt, max_tokens)
