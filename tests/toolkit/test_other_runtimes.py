"""The files on Arm processors, under emulation, and on the oldest runtimes that the docs name."""

import os
import subprocess
from functools import cache

import numpy as np
import onnx
import pytest
import torch
from device_cases import Case, Encoder, normal, sentences, sqnr
from small_networks import cnn
from torch import nn

from edge8.exporters.runtimes.open import open_file
from edge8.exporters.targets.catalogue import TARGETS
from edge8.exporters.write import write_file

SCRIPT = """
import importlib, sys, numpy as np
for path in sys.argv[2:]:
    arrays = list(np.load(path + ".in.npz").values())
    if path.endswith(".onnx"):
        import onnxruntime
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(path, options)
        y = session.run(None, {x.name: a for x, a in zip(session.get_inputs(), arrays)})[0]
    else:
        interpreter = importlib.import_module(sys.argv[1] + ".interpreter").Interpreter(path)
        interpreter.allocate_tensors()
        for detail, array in zip(interpreter.get_input_details(), arrays):
            interpreter.set_tensor(detail["index"], array)
        interpreter.invoke()
        y = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
    np.save(path + ".out.npy", y)
"""


@cache
def case(name):
    torch.manual_seed(0)
    if name == "encoder":
        return Case(Encoder("mask by selection"), **sentences())
    return Case(cnn(getattr(nn, name)), input=normal(32, 3, 24, 24))


def setting(variable):
    return os.environ.get(variable) or pytest.skip(f"{variable} is not set; see .ci/run")


def assert_as_accurate(python, package, targets, folder):
    """Each network's default file and its fastest one."""
    files = {}
    for name in ("SiLU", "Hardswish", "GELU", "Mish", "encoder"):
        for target in map(TARGETS.get, targets):
            (own := folder / f"{name} {target.name}").mkdir()
            write_file(
                case(name).pipeline.select(target).plan, default := own / f"a{target.suffix}"
            )
            files |= dict.fromkeys((default, case(name).write(target.name, own, 0)), case(name))
    for path, network in files.items():
        np.savez(f"{path}.in.npz", *open_file(path).stored_inputs(network.pipeline.example))
    subprocess.run([*python, "-c", SCRIPT, package, *files], check=True)
    for path, network in files.items():
        expected = network.expected(feed := network.pipeline.example)
        here = sqnr(expected, open_file(path).run(feed)[0])
        assert sqnr(expected, np.load(f"{path}.out.npy")) > max(min(here, 60) - 3, 20), path


@pytest.mark.parametrize("cpu", ["cortex-a53", "cortex-a76"], ids=["plain", "dot product"])
def test_arm(cpu, tmp_path):
    root = setting("EDGE8_ARM_ROOT")
    python = ["qemu-aarch64", "-cpu", cpu, "-L", root, f"{root}/usr/bin/python3"]
    targets = ["onnxruntime", "onnxruntime-arm", "litert"]
    assert_as_accurate(python, "ai_edge_litert", targets, tmp_path)


def test_the_oldest_onnx_runtime_and_litert(tmp_path):
    targets = ["onnxruntime", "litert"]
    assert_as_accurate([setting("EDGE8_OLDEST_PYTHON")], "ai_edge_litert", targets, tmp_path)


def test_tflite_runtime_2_14(tmp_path):
    python = [setting("EDGE8_TFLITE_RUNTIME_PYTHON")]
    assert_as_accurate(python, "tflite_runtime", ["tflite-runtime"], tmp_path)


def test_an_arm_file_has_signed_activations(tmp_path):
    path = case("Mish").write("onnxruntime-arm", tmp_path, 0)
    graph = onnx.load(path).graph
    assert {"QuantizeLinear", "GatherElements"} <= {node.op_type for node in graph.node}
    assert onnx.TensorProto.UINT8 not in {tensor.data_type for tensor in graph.initializer}
    assert case("Mish").sqnr(path) > 25
