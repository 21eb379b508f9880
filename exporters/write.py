"""Writes a plan's file, and what its target needs beside it."""

from pathlib import Path
from typing import Any

import onnx_ir as ir

from edge8.exporters.boundary import Feed, State
from edge8.exporters.errors import Edge8Error
from edge8.exporters.graph.program import Program
from edge8.exporters.graph.shapes import fix_shapes
from edge8.exporters.onnx.write import write_onnx
from edge8.exporters.plan.plan import Plan
from edge8.exporters.runtimes.micro import MicroSession
from edge8.exporters.runtimes.open import open_file
from edge8.exporters.runtimes.session import made_up_inputs
from edge8.exporters.runtimes.vela import VelaResult, compile_for_ethos
from edge8.exporters.targets.target import Target
from edge8.exporters.tflite.c_array import write_c_array
from edge8.exporters.tflite.reader import TfliteFile
from edge8.exporters.tflite.self_test import write_self_test
from edge8.exporters.tflite.write import write_tflite


def write_file(plan: Plan, path: Path) -> None:
    """The path's suffix names the format."""
    (write_tflite if path.suffix.lower() == ".tflite" else write_onnx)(plan, path)


def write_float(
    model: ir.Model, path: Path, example: Feed, state: State | None = None, **record: Any
) -> None:
    """`example` gives a TFLite file its shapes; an ONNX file keeps dynamic axes."""
    state = state or State()
    model = fix_shapes(model, example) if path.suffix.lower() == ".tflite" else model
    write_file(
        Plan(Program.of(model, state.pairs), preprocessing=record, initial_state=state.record), path
    )


def deploy(plan: Plan, path: Path) -> VelaResult | None:
    """Write the file. Gives what an NPU's compiler made of it."""
    target = plan.target
    assert target
    write_file(plan, path)
    if target.npu:
        return compile_for_ethos(path, target, plan.board, path.parent / "vela")
    if isinstance(session := target.cores and open_file(path).session, MicroSession):
        if broken := broken_limits(target, session.file):
            raise Edge8Error(f"{broken[0]} Rewrite that op, or choose another target.")
        cpu, inputs = plan.board.cpu, made_up_inputs(session.inputs)
        arenas = session.device_arena(cpu), session.device_arena(cpu, armclang=True)
        header, _ = write_c_array(path, path.parent, arenas, cpu)
        write_self_test(header, inputs, session.bind(inputs)())
    return None


def broken_limits(target: Target, file: TfliteFile) -> list[str]:
    return [
        f"CMSIS-NN cannot run the {call.op} {call.name!r}: {limit.reason}."
        for call in file.ops()
        if (limit := target.broken_limit(call))
    ]
