"""What every kind of model looks like, before and after it is captured."""

import hashlib
import logging
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import onnx_ir as ir

from edge8.exporters.boundary import Array, Feed, State, TensorSpec
from edge8.exporters.sources.hints import Hints


@dataclass(frozen=True)
class Forward:
    """What a module says of its inputs: the names that `forward` takes, but no shapes.

    `accepts` tries a batch on it.
    """

    names: tuple[str, ...]
    required: int
    positional: tuple[str, ...] = ()
    any_positional: bool = False
    any_keyword: bool = False
    accepts: Callable[[Feed], bool] = lambda _: True


@dataclass(frozen=True)
class Captured:
    """A private float32 graph at opset 21, beside the user's own model as the reference.

    `run` takes a batch of any size. `float_file(folder)` gives the float ONNX file to measure
    against; it writes into the folder only if the source is not such a file already.
    """

    model: ir.Model
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    run: Callable[[Feed], list[Array]]
    float_file: Callable[[Path], Path]
    state: State = field(default_factory=State)


@dataclass(frozen=True)
class Source:
    """A model that has passed the cheap checks. Hand `expects` to `read_samples`.

    `capture` takes one or more batches. For a module, axes that differ between them are dynamic.
    """

    stem: str
    files: tuple[Path, ...]
    expects: tuple[TensorSpec, ...] | Forward
    capture: Callable[[Sequence[Feed]], Captured]
    digest: Callable[[], str]
    hints: Hints = field(default_factory=Hints)
    gives: tuple[TensorSpec, ...] = ()  # the outputs, where they are known before capture

    @property
    def inputs(self) -> tuple[TensorSpec, ...] | None:
        """None for a module, whose shapes come from the data."""
        return None if isinstance(self.expects, Forward) else self.expects


def digest_files(files: Iterable[Path]) -> str:
    """SHA-256 of the files end to end, which for one file is what sha256sum prints."""
    digest = hashlib.sha256()
    for path in files:
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: digest)
    return digest.hexdigest()


@contextmanager
def silenced() -> Iterator[None]:
    """Libraries log and warn about their own workings, which the user cannot act on."""
    before = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
