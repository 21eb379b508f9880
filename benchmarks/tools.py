"""The tools under test, each as the command that makes one file from a case."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from benchmarks.cases import CONTEXT, STREAM_FLAGS, Case
from benchmarks.environments import programs

Command = Sequence[str | Path]


def is_network(case: Case) -> bool:
    return case.network.suite == "networks"


def is_transformer(case: Case) -> bool:
    return case.network.transformer_like


def generates(case: Case) -> bool:
    return case.network.task == "generate"


def is_stateless(suffix: str, case: Case) -> bool:
    return case.float_file.suffix == suffix and not case.streams


@dataclass(frozen=True)
class Tool:
    """`command` is given the case and the file to write. Tools of one `run` share a command."""

    name: str
    file_name: str
    command: Callable[[Case, Path], Command]
    suits: Callable[[Case], bool] = is_network
    quantizes: bool = True
    after: Tool | None = None  # a tool whose file this one reads, and whose cost it includes
    run: str | None = None

    def file(self, case: Case) -> Path:
        return case.work / "files" / case.name / (self.run or self.name) / self.file_name


def script(case: Case, environment: str, module: str, *arguments: str | Path) -> Command:
    python = programs(case.work, environment) / "python"
    return [python, "-m", f"benchmarks.{module}", *case.arguments(), *arguments]


def peer(environment: str, module: str, *mode: str) -> Callable[[Case, Path], Command]:
    return lambda case, out: script(case, environment, f"peers.with_{module}", *mode, out)


def ai_edge_quantizer(mode: str, case: Case, out: Path) -> Command:
    source = LITERT_EXPORT.file(case) if is_network(case) else case.float_file
    return script(case, "litert-torch", "peers.with_ai_edge_quantizer", mode, source, out)


def genai_builder(precision: str, case: Case, out: Path) -> Command:
    flags = ("-p", precision, "-e", "cpu", "-i", case.float_file, "-o", out, "-c", out.parent)
    return [sys.executable, "-m", "onnxruntime_genai.models.builder", *flags]


def edge8(*flags: str) -> Callable[[Case, Path], Command]:
    def command(case: Case, out: Path) -> Command:
        own = STREAM_FLAGS if case.streams else ("--context", str(CONTEXT)) * generates(case)
        job = case.float_file, "--data", case.data("calibration"), "--out", out.parent
        return [sys.executable, "-m", "edge8", "quantize", *job, *own, *flags]

    return command


def edge8_export(case: Case, out: Path) -> Command:
    shapes = [f"--shape={name}={','.join(map(str, axes))}" for name, axes in case.shapes.items()]
    job = f"benchmarks.networks:{case.model}", "--data", case.data("calibration"), "--out", out
    return [sys.executable, "-m", "edge8", "export", *job, *shapes]


FILES = {"onnxruntime": "float.onnxruntime.onnx", "litert": "float.litert.tflite"}
BUNDLES = {"onnxruntime": "float.onnxruntime", "litert": "float.litert.litertlm"}
RECIPES = ("static", "dynamic")
LITERT_EXPORT = Tool(
    "litert-torch-export", "float.tflite", peer("litert-torch", "litert_torch"), quantizes=False
)

TOOLS = [
    *(
        Tool(f"onnxruntime-{mode}", "int8.onnx", peer("onnxruntime", "onnxruntime", mode), suits)
        for mode, suits in {
            "static": partial(is_stateless, ".onnx"),
            "static-linear": lambda case: (
                is_transformer(case) or (is_stateless(".onnx", case) and not is_network(case))
            ),
            "dynamic": is_transformer,
        }.items()
    ),
    Tool("nncf", "int8.onnx", peer("nncf", "nncf")),
    Tool("nncf-openvino", "int8.xml", peer("nncf", "nncf")),
    LITERT_EXPORT,
    *(
        Tool(f"litert-torch-{r}", "int8.tflite", partial(ai_edge_quantizer, r), after=LITERT_EXPORT)
        for r in RECIPES
    ),
    *(
        Tool(
            f"ai-edge-quantizer-{r}",
            "int8.tflite",
            partial(ai_edge_quantizer, r),
            partial(is_stateless, ".tflite"),
        )
        for r in RECIPES
    ),
    *(Tool(f"genai-{p}", "model", partial(genai_builder, p), generates) for p in ("int8", "int4")),
    Tool("litert-torch-int8", "model.litertlm", peer("litert-torch", "litert_lm"), generates),
    Tool("edge8-export", "float.tflite", edge8_export, quantizes=False),
    *(
        Tool(f"edge8-{target}-fast", name, edge8("--effort", "fast", "--target", target))
        for target, name in FILES.items()
    ),
    *(
        Tool(f"edge8-{target}", name, edge8(), lambda case: not generates(case), run="edge8")
        for target, name in FILES.items()
    ),
    *(
        Tool(f"edge8-{target}{size}", name, edge8(*flags), generates, run=f"edge8{size}")
        for size, flags in {"": (), "-92MB": ("--max-flash", "92MB")}.items()
        for target, name in BUNDLES.items()
    ),
]
