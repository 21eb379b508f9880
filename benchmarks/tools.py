"""The tools under test, each as the command that makes one file from a case."""

import sysconfig
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.cases import Case
from benchmarks.environments import programs

Command = Sequence[str | Path]


@dataclass(frozen=True)
class Tool:
    name: str
    file_name: str
    command: Callable[[Case, Path], Command]  # from the case and the file to write
    quantizes: bool = True
    after: Tool | None = None  # a tool whose file this one reads, and whose cost it includes
    transformers_only: bool = False

    @property
    def is_edge8(self) -> bool:
        return self.name.startswith("edge8")

    def suits(self, case: Case) -> bool:
        return case.network.transformer_like or not self.transformers_only

    def file(self, case: Case) -> Path:
        return case.work / "files" / case.name / self.name / self.file_name


def script(case: Case, environment: str, module: str, *arguments: str | Path) -> Command:
    python = programs(case.work, environment) / "python"
    return [python, "-m", f"benchmarks.{module}", *case.arguments(), *arguments]


def onnxruntime(mode: str, case: Case, out: Path) -> Command:
    return script(case, "onnxruntime", "peers.with_onnxruntime", mode, out)


def nncf(case: Case, out: Path) -> Command:
    return script(case, "nncf", "peers.with_nncf", out)


def litert_torch(case: Case, out: Path) -> Command:
    return script(case, "litert-torch", "peers.with_litert_torch", out)


def ai_edge_quantizer(mode: str, case: Case, out: Path) -> Command:
    source = LITERT_EXPORT.file(case)
    return script(case, "litert-torch", "peers.with_ai_edge_quantizer", mode, source, out)


def edge8_quantize(target: str, effort: str, case: Case, out: Path) -> Command:
    data = case.folder / "calibration.npz"
    program = Path(sysconfig.get_path("scripts"), "edge8")
    options = ["--target", target, "--effort", effort, "--out", str(out.parent)]
    return [program, "quantize", case.float_file, "--data", data, *options]


def edge8_export(case: Case, out: Path) -> Command:
    program = programs(case.work, "networks") / "edge8"
    data = case.folder / "calibration.npz"
    shapes = [f"--shape={name}={','.join(map(str, axes))}" for name, axes in case.shapes.items()]
    factory = f"benchmarks.networks:{case.model}"
    return [program, "export", factory, "--data", data, *shapes, "--out", out]


LITERT_EXPORT = Tool("litert-torch-export", "float.tflite", litert_torch, quantizes=False)

TOOLS = [
    Tool("onnxruntime-static", "int8.onnx", partial(onnxruntime, "static")),
    Tool(
        "onnxruntime-static-linear",
        "int8.onnx",
        partial(onnxruntime, "static-linear"),
        transformers_only=True,
    ),
    Tool(
        "onnxruntime-dynamic", "int8.onnx", partial(onnxruntime, "dynamic"), transformers_only=True
    ),
    Tool("nncf", "int8.onnx", nncf),
    LITERT_EXPORT,
    *(
        Tool(
            f"litert-torch-{mode}",
            "int8.tflite",
            partial(ai_edge_quantizer, mode),
            after=LITERT_EXPORT,
        )
        for mode in ("static", "dynamic")
    ),
    Tool("edge8-export", "float.tflite", edge8_export, quantizes=False),
    *(
        Tool(
            f"edge8-{target}-{effort}",
            f"float.{target}.{suffix}",
            partial(edge8_quantize, target, effort),
        )
        for target, suffix in (("onnxruntime", "onnx"), ("litert", "tflite"))
        for effort in ("fast", "default")
    ),
]
