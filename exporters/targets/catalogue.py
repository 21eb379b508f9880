"""Every target, by name."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from edge8.exporters.errors import Edge8Error
from edge8.exporters.targets.ethos import ETHOS_U55, ETHOS_U65, ETHOS_U85
from edge8.exporters.targets.litert import LITERT, TFLITE_RUNTIME
from edge8.exporters.targets.micro import MICRO
from edge8.exporters.targets.onnxruntime import ONNXRUNTIME, ONNXRUNTIME_ARM
from edge8.exporters.targets.qnn import QNN
from edge8.exporters.targets.target import Target

_ALL = (
    ONNXRUNTIME,
    ONNXRUNTIME_ARM,
    LITERT,
    TFLITE_RUNTIME,
    MICRO,
    ETHOS_U55,
    ETHOS_U65,
    ETHOS_U85,
    QNN,
)
TARGETS = {target.name: target for target in _ALL}
# For each format, the target that takes any file. They are also what `quantize` writes by default.
GENERAL = {target.suffix: target for target in (ONNXRUNTIME, LITERT)}
DEFAULT_TARGETS = tuple(target.name for target in GENERAL.values())


def find_target(name: str, assume_vnni: bool = False) -> Target:
    if name not in TARGETS:
        raise Edge8Error(f"{name!r} is not a target. Choose from: {', '.join(TARGETS)}.")
    return replace(TARGETS[name], saturating_pairs=False) if assume_vnni else TARGETS[name]


def find_targets(names: str | Sequence[str], assume_vnni: bool = False) -> list[Target]:
    listed = [names] if isinstance(names, str) else dict.fromkeys(names or DEFAULT_TARGETS)
    return [find_target(name, assume_vnni) for name in listed]


def names_where(holds: Callable[[Target], object]) -> str:
    """For a message that says which targets to try."""
    return " or ".join(name for name, target in TARGETS.items() if holds(target))
