"""The arena that a file needs on a 32-bit core, found as TFLite Micro lays it out."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from edge8.exporters.targets.cmsis_memory import kept_bytes, round_up, scratch_bytes
from edge8.exporters.targets.target import Cortex
from edge8.exporters.tflite.calls import FileOp
from edge8.exporters.tflite.reader import TfliteFile

# The bytes that the interpreter keeps for itself, and for each of these.
BASE, OP, TENSOR, PORT, SCRATCH = 164, 32, 12, 64, 4
# While it plans, it borrows for each tensor, each one to be placed, and each scratch buffer.
PLANNING_BASE, PLANNING_TENSOR, PLANNING_BUFFER, PLANNING_SCRATCH = 176, 24, 40, 36
# While it prepares an op, it borrows for each operand and for each of its scales.
PREPARING_TENSOR, PREPARING_SCALE = 52, 4


@dataclass(frozen=True, order=True)
class Lifetime:
    """A buffer, and the first and last steps at which it is in use."""

    size: int
    first: int
    last: int


def arena_bytes(file: TfliteFile, core: Cortex) -> int:
    calls, inputs, outputs = file.ops(), file.ports("Inputs"), file.ports("Outputs")
    lives = {x.index: Lifetime(x.bytes, 0, 0) for x in inputs}
    scratch: list[Lifetime] = []
    for step, call in enumerate(calls, 1):
        lives |= {x.index: Lifetime(x.bytes, step, step) for x in call.outputs}
        lives |= {
            x.index: replace(lives[x.index], last=step) for x in call.inputs if x.index in lives
        }
        scratch += (Lifetime(size, step, step) for size in scratch_bytes(call, core))
    lives |= {x.index: replace(lives[x.index], last=len(calls)) for x in outputs}
    buffers = [*(lives[index] for index in sorted(lives)), *scratch]

    kept = BASE + TENSOR * file.tensor_count + SCRATCH * len(scratch)
    kept += sum(OP + kept_bytes(call, core) for call in calls)
    running = PORT * (len(inputs) + len(outputs)) + packed_size(buffers)
    planning = PLANNING_BASE + PLANNING_TENSOR * file.tensor_count
    planning += PLANNING_BUFFER * len(buffers) + PLANNING_SCRATCH * len(scratch)
    preparing = PLANNING_BASE + max(map(_borrowed, calls))
    return round_up(kept + max(running, planning, preparing))


def _borrowed(call: FileOp) -> int:
    """A convolution opens its image, weights and result twice."""
    again = (*call.inputs[:-1], *call.outputs) if "CONV" in call.op else ()
    operands = (*call.inputs, *call.outputs, *again)
    return sum(PREPARING_TENSOR + PREPARING_SCALE * x.scales for x in operands)


def packed_size(buffers: Sequence[Lifetime]) -> int:
    """The largest goes first, and each takes the lowest place that is free while it lives."""
    placed: list[tuple[int, Lifetime]] = []
    aligned = (replace(buffer, size=round_up(buffer.size)) for buffer in reversed(buffers))
    for buffer in sorted(aligned, key=lambda buffer: -buffer.size):
        alive = (p for p in placed if p[1].first <= buffer.last and buffer.first <= p[1].last)
        placed.append((_lowest_gap(alive, buffer.size), buffer))
    return max(start + buffer.size for start, buffer in placed)


def _lowest_gap(taken: Iterable[tuple[int, Lifetime]], size: int) -> int:
    free = 0
    for start, other in sorted(taken):
        if start - free >= size:
            break
        free = max(free, start + other.size)
    return free
