"""A saved plan rebuilds its file, and nothing else passes for one."""

import json
import shutil

import numpy as np
import pytest
from device_cases import Encoder, sentences
from graph_checks import normal, parsed
from layer_zoo import Family
from small_networks import cnn, mlp
from torch import nn

import edge8
from edge8.exporters.targets.catalogue import TARGETS


def check_rebuilt(source, data, folder, targets=tuple(TARGETS), **settings):
    result = edge8.quantize(
        source, data, targets, effort="fast", out=folder / "first", save_plans=True, **settings
    )
    assert [file.failure for file in result.report.files] == [None] * len(targets)
    plans = [*(folder / "first").glob("*.plan.json")]
    assert len({edge8.write(plan, folder / "again") for plan in plans}) == len(targets)

    def contents(side):
        files = (
            f for f in (folder / side).rglob("*.*") if ".plan." not in f.name and f.stem != "report"
        )
        return {file.relative_to(folder / side): file.read_bytes() for file in files}

    assert contents("first") == contents("again")


def test_a_cnn_that_takes_pixels_has_the_same_bytes_on_every_target(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(20, 3, 16, 16), dtype=np.uint8)
    options = edge8.DataOptions(mean=(0.4, 0.5, 0.6), std=(0.2, 0.3, 0.25))
    check_rebuilt(cnn(nn.Mish, width=40), pixels, tmp_path, io="uint8", options=options)


def test_an_encoder_has_the_same_bytes_on_every_target(tmp_path):
    check_rebuilt(Encoder("mask by filling").eval(), sentences(), tmp_path)


@pytest.mark.parametrize("name", ["images", "signals", "tokens"])
def test_the_zoo_has_the_same_bytes(name, tmp_path):
    zoo = Family(name).eval()
    check_rebuilt(zoo, normal(8, *zoo.shape[1:]), tmp_path, ("onnxruntime", "litert"))


def test_subgraphs_dynamic_axes_and_infinite_bounds_are_kept(tmp_path):
    text = """(float[b,t,8] x) => (float[b,t,8] y) <float low = {-0.5}, float zero = {0}> {
        m = MatMul(x, w) c = Clip(m, low) s = ReduceSum<keepdims=0>(c) big = Greater(s, zero)
        y = If(big) <then_branch = a() => (float[b,t,8] p) { p = MatMul(c, w) },
                     else_branch = e() => (float[b,t,8] q) { q = Neg(c) }> }"""
    source = parsed(text, tmp_path / "m.onnx", w=normal(8, 8))
    check_rebuilt(source, normal(20, 5, 8), tmp_path, ("onnxruntime",), precision="int8")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    edge8.quantize(mlp(), normal(40, 64), "litert", out=folder, save_plans=True)
    return folder


@pytest.fixture
def plan(saved, tmp_path):
    shutil.copytree(saved, tmp_path / "copy")
    return tmp_path / "copy" / "sequential.litert.plan.json"


def test_the_tensors_hold_no_float_copy_of_rounded_weights(plan):
    assert plan.with_suffix(".safetensors").stat().st_size < 1.2 * 2 * 64 * 256


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: json.dumps(json.loads(text), indent=4, sort_keys=True).encode(),
    ],
)
def test_a_plan_that_an_editor_saved_again_is_the_same_plan(plan, resave, tmp_path):
    plan.write_bytes(resave(plan.read_text("utf-8")))
    rebuilt = edge8.write(plan, tmp_path / "out")
    assert rebuilt.read_bytes() == (plan.parent / rebuilt.name).read_bytes()


@pytest.mark.parametrize(
    ("suffix", "damage", "message"),
    [
        (".json", lambda data: data.replace(b'"bits": 8', b'"bits": 16', 1), "was changed"),
        (".json", lambda data: data[: len(data) // 2], "damaged, or not a plan"),
        (".json", lambda data: b"[]", "damaged, or not a plan"),
        (".json", lambda data: data.replace(b'"format": 2', b'"format": 3'), "a later edge8"),
        (".safetensors", lambda data: data[:-1] + bytes([data[-1] ^ 1]), "was changed"),
        (".safetensors", lambda data: data[:-9], "its tensors cannot be read"),
        (".safetensors", None, "Keep the two files together"),
    ],
)
def test_an_edited_or_damaged_plan_is_refused(plan, suffix, damage, message, tmp_path):
    path = plan.with_suffix(suffix)
    path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.raises(edge8.Edge8Error, match=message):
        edge8.write(plan, tmp_path / "out")
    assert not (tmp_path / "out").exists()
