"""Match the inputs and outputs that a file stores with those of the source model."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np

from edge8.exporters.boundary import Array, Pixels, Port, TensorSpec
from edge8.exporters.errors import Edge8Error


@dataclass(frozen=True)
class Slot:
    """A boundary tensor: its place among the file's inputs or outputs, and how it is held there."""

    position: int
    stored: TensorSpec
    port: Port
    pixels: Pixels | None = None
    further: tuple[Slot, ...] = ()  # the other parts, if the source's output is split

    @classmethod
    def plain(
        cls, position: int, stored: TensorSpec, scale: float | None = None, zero_point: int = 0
    ) -> Slot:
        axes = tuple(range(len(stored.shape)))
        return cls(position, stored, Port(stored.name, axes, scale, zero_point))

    @property
    def spec(self) -> TensorSpec:
        """The tensor as the source model has it."""
        shape = tuple(self.stored.shape[axis] for axis in np.argsort(self.port.permutation))
        if (axis := self.port.axis) is not None:
            length = sum(int(part.spec.shape[axis]) for part in self.further) + int(shape[axis])
            shape = (*shape[:axis], length, *shape[axis + 1 :])
        dtype = self.stored.dtype
        is_real = self.port.scale or dtype == np.float16
        return TensorSpec(
            self.port.part_of or self.port.name, shape, np.dtype("f4") if is_real else dtype
        )

    def named(self, name: str) -> Slot:
        port = replace(self.port, part_of=name) if self.further else replace(self.port, name=name)
        return replace(self, port=port)

    def read(self, results: Sequence[Array]) -> Array:
        """From all of the file's outputs."""
        parts = [slot.decode(results[slot.position]) for slot in (self, *self.further)]
        return np.concatenate(parts, self.port.axis) if self.further else parts[0]

    def encode(self, array: Array) -> Array:
        if self.pixels:
            array = self.pixels.raw(array)
        if self.port.layout != "source":
            array = array.transpose(self.port.permutation)
        if self.port.scale and not self.pixels:
            limits = np.iinfo(self.stored.dtype)
            codes = np.round(np.asarray(array, float) / self.port.scale) + self.port.zero_point
            array = np.clip(codes, limits.min, limits.max)
        return np.asarray(array, self.stored.dtype, order="C")

    def in_source_layout(self, array: Array) -> Array:
        if self.port.layout == "source":
            return array
        return array.transpose(np.argsort(self.port.permutation).tolist())

    def decode(self, array: Array) -> Array:
        array = self.in_source_layout(array)
        if self.port.scale:
            return dequantize(array, self.port.scale, self.port.zero_point)
        return array.astype("f4") if array.dtype == np.float16 else array


def dequantize(codes: Array, scale: float | Array, zero_point: int | Array) -> Array:
    return np.asarray((codes.astype("f4") - np.float32(zero_point)) * np.float32(scale))


def as_recorded(slots: Sequence[Slot], ports: Sequence[Port]) -> list[Slot]:
    """Our own files keep the source's order, and record the rest."""
    if [len(slot.stored.shape) for slot in slots] != [len(port.permutation) for port in ports]:
        raise Edge8Error(
            "its inputs or outputs differ from those in its edge8 metadata, so it was changed "
            "after it was written. Write it again."
        )
    return [replace(slot, port=port) for slot, port in zip(slots, ports, strict=True)]


def whole(slots: Sequence[Slot]) -> list[Slot]:
    """A slot for each of the source's outputs."""
    groups = groupby(slots, lambda slot: slot.port.part_of or slot.position)
    return [replace(first, further=(*rest,)) for _, (first, *rest) in groups]


def matched(
    slots: Sequence[Slot], specs: Sequence[TensorSpec], side: str, channel_last: bool
) -> list[Slot]:
    """Find each of the reference's tensors among another tool's: by name, else by shape."""
    listing = ", ".join(f"{slot.port.name} {list(slot.stored.shape)}" for slot in slots)
    if len(slots) != len(specs):
        raise Edge8Error(
            f"it has {len(slots)} {side}s ({listing}) and the float model has {len(specs)}. "
            "Give a file that was converted from this model."
        )
    slots = _numbered(slots, specs)
    names = {spec.name for spec in specs}
    result: list[Slot] = []
    for spec in specs:
        named = [slot for slot in slots if _names(slot) & names == {spec.name}]
        taken = {slot.position for slot in result}
        free = [s for s in slots if s.position not in taken and len(_names(s) & names) != 1]
        fitting = [slot for slot in named or free if _layouts(slot, spec, channel_last)]
        if not fitting:
            raise Edge8Error(
                f"none of its {side}s ({listing}) fits the float model's {spec.name} "
                f"{list(spec.shape)}. Give a file that was converted from this model."
            )
        if len(fitting) > 1:
            raise Edge8Error(
                f"several of its {side}s ({listing}) could be the float model's {spec.name}. "
                f"Convert it again with the {side}s' names kept."
            )
        layouts = _layouts(fitting[0], spec, channel_last)
        if len(layouts) > 1:
            raise Edge8Error(
                f"the shape {list(fitting[0].stored.shape)} of its {side} {spec.name} could be "
                "channel-first or channel-last. Convert it at a size that tells them apart."
            )
        port = replace(fitting[0].port, name=spec.name, permutation=layouts[0])
        result.append(replace(fitting[0], port=port))
    return result


def _numbered(slots: Sequence[Slot], specs: Sequence[TensorSpec]) -> Sequence[Slot]:
    """litert-torch drops the names, and calls the nth argument args_n and result output_n."""
    pattern = re.compile(r"(?:serving_default_)?(?:args|output)_(\d+)(?::0)?")
    numbers = [int(found[1]) for slot in slots if (found := pattern.fullmatch(slot.port.name))]
    has_own_names = any(spec.name in _names(slot) for spec in specs for slot in slots)
    if has_own_names or sorted(numbers) != list(range(len(specs))):
        return slots
    return [slot.named(specs[n].name) for slot, n in zip(slots, numbers, strict=True)]


def _names(slot: Slot) -> set[str]:
    """TensorFlow's converter turns `x` into `serving_default_x:0`."""
    name = slot.port.name
    return {name, name.removeprefix("serving_default_").removesuffix(":0")}


def _layouts(slot: Slot, spec: TensorSpec, channel_last: bool) -> list[tuple[int, ...]]:
    """The permutations that give the stored shape, and that would order the data differently."""
    rank = len(spec.shape)
    if rank != len(slot.stored.shape) or (slot.spec.dtype.kind == "f") != (spec.dtype.kind == "f"):
        return []
    candidates = [tuple(range(rank))]
    if channel_last and rank >= 3:
        candidates.append((0, *range(2, rank), 1))
    # The batch axis is left out, since a runner splits and pads batches.
    sizes = {
        axes: [(spec.shape[axes[i]], slot.stored.shape[i]) for i in range(1, rank)]
        for axes in candidates
    }
    fits = [
        axes
        for axes, pairs in sizes.items()
        if all(a == b or isinstance(a, str) or isinstance(b, str) for a, b in pairs)
    ]
    # A fixed size that reappears is better evidence than a dynamic axis that would take any.
    evidence = {axes: sum(isinstance(a, int) and a == b for a, b in sizes[axes]) for axes in fits}
    best = [axes for axes in fits if evidence[axes] == max(evidence.values())]
    orders = {tuple(axis for axis in axes if spec.shape[axis] != 1) for axes in best}
    return best[:1] if len(orders) == 1 else best
