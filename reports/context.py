"""All that is needed to repeat a run."""

import platform
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any

from edge8.reports.profiling.machine import processor_name

PACKAGES = (
    "edge8 numpy onnx onnxruntime ai-edge-litert torch ethos-u-vela tflite-micro onnxruntime-qnn"
)


def installed_versions() -> dict[str, str]:
    found = {
        name: d.version for name in PACKAGES.split() for d in metadata.distributions(name=name)
    }
    return {"python": platform.python_version(), **found}


@dataclass(frozen=True)
class Context:
    """`model` titles the report. `hashes` maps a role, such as "model", to its SHA-256.

    `held_back` says that the samples were split from DATA, for want of validation data.
    `calibrated` is the number of distinct samples that calibration saw.
    """

    command: str = ""
    model: str = ""
    hashes: Mapping[str, str] = field(default_factory=dict)
    preprocessing: Mapping[str, Any] = field(default_factory=dict)
    held_back: bool = False
    calibrated: int | None = None
    versions: Mapping[str, str] = field(default_factory=installed_versions)
    processor: str = field(default_factory=processor_name)
