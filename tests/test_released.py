"""What release 0.1.0 wrote, in `released/`, still opens whole."""

import json
from pathlib import Path

import numpy as np
import pytest

import edge8

RELEASED = Path(__file__).parent / "released"
FILES = [
    RELEASED / f"digits.{name}"
    for name in ("onnxruntime.onnx", "litert.tflite", "ethos-u55.tflite")
]


def stored(name):
    return json.loads((RELEASED / name).read_bytes())


def holds(old, new):
    """Whether `new` has every field of `old`, with its value."""
    if isinstance(old, dict):
        return all(key in new and holds(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(holds, old, new, strict=True))
    return old == new


def fields(record):
    """The paths of all its fields."""
    if isinstance(record, dict):
        return {(key, *path) for key, value in record.items() for path in fields(value) | {()}}
    return set().union(*map(fields, record)) if isinstance(record, list) else set()


def test_the_report_loads_whole_and_renders():
    report = edge8.Report.load(RELEASED)
    assert holds(stored("report.json"), json.loads(report.to_json()))
    assert all(file.target in report.to_html() for file in report.files)


def test_the_files_measure_as_their_report_says():
    x, y = np.load(RELEASED / "x.npy"), np.load(RELEASED / "y.npy")
    report = edge8.compare(RELEASED / "digits.onnx", FILES, x, labels=y)
    assert report.ok
    for now, then in zip(report.files, stored("report.json")["files"], strict=True):
        assert (now.target, now.sha256) == (then["target"], then["sha256"])
        sqnr = then["fidelity"]["sqnr"]  # from a fifth of these samples
        assert sqnr["low"] - 1 < now.fidelity.sqnr.value < sqnr["high"] + 1


def test_a_profile_keeps_its_fields(tmp_path):
    edge8.profile(FILES[:2], seconds=0.05, out=tmp_path)
    assert fields(stored("profile.json")) <= fields(
        json.loads((tmp_path / "profile.json").read_bytes())
    )


def test_an_inspection_keeps_its_figures():
    then = stored("inspection.json")
    now = json.loads(edge8.inspect(RELEASED / "digits.onnx", RELEASED / "x.npy").to_json())
    for old, new in zip(then["layers"], now["layers"], strict=True):
        assert new.pop("gradient") == pytest.approx(old.pop("gradient"), rel=0.2)
        assert new.pop("int8_sqnr") == pytest.approx(old.pop("int8_sqnr"), abs=0.5)
        for key, value in old.items():
            assert new[key] == (pytest.approx(value, rel=1e-3) if type(value) is float else value)


def test_a_plan_keeps_its_fields_and_only_write_refuses_it(tmp_path):
    result = edge8.quantize(RELEASED / "digits.onnx", RELEASED / "x.npy", "litert")
    assert fields(stored("digits.litert.plan.json")) <= fields(json.loads(result.plans["litert"]))
    with pytest.raises(edge8.Edge8Error, match=r"format 1 holds no weights.*Save it again"):
        edge8.write(RELEASED / "digits.litert.plan.json", tmp_path)
