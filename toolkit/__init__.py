"""Accurate, fast int8 ONNX and TFLite files from PyTorch and ONNX networks.

Each name loads on first use, so that importing edge8 costs nothing.
"""

import os
from importlib import import_module
from typing import TYPE_CHECKING

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

_HOMES = {
    "Budget": "reports.metrics.budget",
    "DataOptions": "calibration.data.options",
    "Edge8Error": "exporters.errors",
    "Hardware": "deployment",
    "Report": "reports.report",
    "Result": "result",
    "compare": "comparison",
    "costs": "costing",
    "export": "float_export",
    "generate": "generation",
    "inspect": "inspection",
    "prepare": "preparation",
    "profile": "profiling",
    "quantize": "quantization",
    "study_activations": "study",
    "write": "rebuilding",
}

if TYPE_CHECKING:
    from edge8.calibration.data.options import DataOptions as DataOptions
    from edge8.comparison import compare as compare
    from edge8.costing import costs as costs
    from edge8.deployment import Hardware as Hardware
    from edge8.exporters.errors import Edge8Error as Edge8Error
    from edge8.float_export import export as export
    from edge8.generation import generate as generate
    from edge8.inspection import inspect as inspect
    from edge8.preparation import prepare as prepare
    from edge8.profiling import profile as profile
    from edge8.quantization import quantize as quantize
    from edge8.rebuilding import write as write
    from edge8.reports.metrics.budget import Budget as Budget
    from edge8.reports.report import Report as Report
    from edge8.result import Result as Result
    from edge8.study import study_activations as study_activations
else:
    __all__ = sorted(_HOMES)

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__():
        return __all__
