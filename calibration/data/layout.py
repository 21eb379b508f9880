"""Find the samples in an array, and bring each to the shape and type that the model takes.

An axis is moved or added only where the array does not fit as it is, and then only in one way.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from edge8.calibration.data.options import DataOptions
from edge8.calibration.data.shapes import Expected, check_size, named_shapes, show
from edge8.exporters.boundary import Array, TensorSpec
from edge8.exporters.errors import Edge8Error

Shape = tuple[int, ...]
Wanted = tuple[int | str, ...]

LARGEST_TRIAL = 2**25  # values
FLOAT = np.dtype("float32")


def leading_axes(shape: Shape, spec: TensorSpec) -> list[int]:
    """How many of the first axes could count samples, the likeliest reading first.

    1 is the usual; 0 is a lone sample; 2 is a stack of batches.
    """
    wanted = spec.shape[1:]
    leads = [1, 0, 2] if len(shape) > 1 and shape[1] in (1, spec.shape[0]) else [1, 0]
    leads = [lead for lead in leads if lead <= len(shape) and _move(shape[lead:], wanted)]
    return sorted(leads, key=lambda lead: len(shape) - lead != len(wanted))


def count_samples(
    shapes: Mapping[str, Shape], specs: Sequence[TensorSpec]
) -> tuple[list[int], int]:
    """Each input's number of leading axes, and the number of samples under them."""
    leads, counts = [], {}
    for spec in specs:
        shape = shapes[spec.name]
        if not (possible := leading_axes(shape, spec)):
            raise _misfit(shape, spec)
        check_size(shape[possible[0] :], spec.name)
        leads.append(possible[0])
        if spec.batched or possible[0]:  # else all samples share it
            counts[spec.name] = int(np.prod(shape[: possible[0]]))
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"{count} of {name}" for name, count in counts.items())
        raise Edge8Error(f"it has {listed}. Give every input the same number of samples.")
    return leads, next(iter(counts.values()), 1)


def arrange(sample: Array, spec: TensorSpec) -> Array:
    if not (move := _move(sample.shape, spec.shape[1:])):
        raise _misfit((1, *sample.shape), spec)
    return move(sample)


def convert(sample: Array, spec: TensorSpec) -> Array:
    if sample.dtype.kind not in "fiub":
        raise Edge8Error(f"{spec.name} holds {sample.dtype} values. Give real numbers.")

    with np.errstate(over="ignore", invalid="ignore"):
        result = np.asarray(sample, spec.dtype, order="C")
    if (
        sample.dtype.kind == "f"
        and not np.isfinite(result if spec.dtype == FLOAT else sample).all()
    ):
        what = "NaN" if np.isnan(sample).any() else "an infinite value, or one beyond float32"
        raise Edge8Error(f"{spec.name} holds {what}. Remove that sample, or mend it.")
    if spec.dtype.kind != "f" and result.dtype != sample.dtype and (result != sample).any():
        raise Edge8Error(
            f"{spec.name} holds {sample[result != sample][0]}, which the model's {spec.dtype} "
            "input cannot take. Give data of that type."
        )
    return result


def infer_specs(
    arrays: Mapping[str, Any],
    expected: Expected,
    options: DataOptions,
    leads: Sequence[int] = (1, 0),
) -> tuple[TensorSpec, ...]:
    """A module's inputs: the first reading of the arrays that the module accepts."""
    if isinstance(expected, Sequence):
        return tuple(expected)
    given = named_shapes(options.shapes, list(arrays))
    if all(len(array.shape) <= 1 for array in arrays.values()):
        leads = (0, 1)
    readings, scaled = [], options.preprocess or options.mean or options.std
    casts = (True, False) if scaled else (False, True)
    for lead, form, as_float in itertools.product(leads, range(3), casts):
        reading = [
            _reading(name, array, given.get(name), lead, form, as_float)
            for name, array in arrays.items()
        ]
        if reading not in readings:
            readings.append(reading)
    for reading in readings:
        if any(math.prod(shape) > LARGEST_TRIAL for _, shape in reading):
            continue
        feed = {spec.name: np.ones((1, *shape), spec.dtype) for spec, shape in reading}
        if expected is None or expected.accepts(feed):
            return tuple(spec for spec, _ in reading)
    return tuple(spec for spec, _ in readings[0])  # and the module will say what is wrong


def _reading(
    name: str, array: Any, given: Shape | None, lead: int, form: int, as_float: bool
) -> tuple[TensorSpec, Shape]:
    """Form 0 takes a sample as it is, 1 puts its last axis first, and 2 adds a channel axis."""
    shape, fixed = tuple(array.shape[lead:]), 0
    if form == 1 and len(shape) >= 3:
        shape, fixed = (shape[-1], *shape[:-1]), 1
    elif form == 2 and 1 <= len(shape) <= 2:
        shape, fixed = (1, *shape), 1
    axes = (size if i < fixed else f"axis{i + 1}" for i, size in enumerate(shape))
    dtype = np.dtype(array.dtype).newbyteorder("=")
    if dtype.kind not in "iub" or as_float:
        dtype = FLOAT
    return TensorSpec(name, given or ("batch", *axes), dtype), given[1:] if given else shape


def _move(shape: Shape, wanted: Wanted) -> Callable[[Array], Array] | None:
    def fits(shape: Shape, wanted: Wanted) -> bool:
        return len(shape) == len(wanted) and all(
            isinstance(axis, str) or axis == size for size, axis in zip(shape, wanted, strict=True)
        )

    if fits(shape, wanted):
        return lambda sample: sample
    if len(wanted) >= 3 or all(isinstance(axis, int) for axis in wanted):
        if shape[-1:] == wanted[:1] and fits(shape[:-1], wanted[1:]):
            return lambda sample: np.moveaxis(sample, -1, 0)
        if shape[:1] == wanted[-1:] and fits(shape[1:], wanted[:-1]):
            return lambda sample: np.moveaxis(sample, 0, -1)
    if wanted[:1] == (1,) and fits(shape, wanted[1:]):
        return lambda sample: sample[None]
    if wanted[-1:] == (1,) and fits(shape, wanted[:-1]):
        return lambda sample: sample[..., None]
    return None


def _misfit(shape: Shape, spec: TensorSpec) -> Edge8Error:
    return Edge8Error(
        f"it has the shape {show(shape)}, but the model's input {spec.name!r} takes "
        f"{show(('N', *spec.shape[1:]))}. Give N samples of that shape."
    )
