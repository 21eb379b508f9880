"""Each task's figures, against values that are worked out here."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from graph_checks import normal, parsed
from layer_zoo import Program
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from task_cases import photos, yolo_file
from torch import nn

import edge8
from edge8.exporters.runtimes.open import open_file
from edge8.reports.tasks.detection import Detection
from edge8.reports.tasks.task import Evidence


@pytest.fixture(scope="module")
def squares(tmp_path_factory):
    folder = tmp_path_factory.mktemp("squares")
    return yolo_file(folder), photos(folder), folder


def compared(tmp_path, x, change, **settings):
    """A model that gives its input, against one that adds `change` to it."""
    shape = f"float[1,{','.join(map(str, x.shape[1:]))}]"
    text = f"({shape} x) => ({shape} y) {{ y = Add(x, change) }}"
    files = (parsed(text, tmp_path / f"{n}.onnx", change=np.float32(n * change)) for n in (0, 1))
    return edge8.compare(*files, x.astype("f4"), **settings)


def test_the_example_finds_the_squares_with_the_int8_file(squares, tmp_path):
    model, pictures, folder = squares
    script = runpy.run_path(str(Path(__file__).parents[2] / "examples/yolo_detector.py"))
    result, found = script["main"](model, pictures, tmp_path)
    truth = COCO(folder / "coco.json")
    for name, (box,) in found.items():
        left, top, *_ = truth.imgToAnns[int(name[:-4])][0]["bbox"]
        np.testing.assert_allclose(box, [left, top, left + 32, top + 32], atol=6)
    task, page = result.report.files[0].fidelity.task, (tmp_path / "report.html").read_text()
    assert result.report.ok and task.recognised and task.kept.value.value > 95
    assert "data:image/jpeg" in page and "&lt;b&gt;green" in page and "<b>green" not in page
    assert "along axis 1" in str(result.report)
    assert edge8.Report.load(tmp_path) == result.report


def test_an_npu_takes_the_whole_detector_and_the_header_names_the_parts(squares, tmp_path):
    result = edge8.quantize(
        *squares[:2], ["ethos-u55", "tflite-micro"], io="int8", out=tmp_path, save_plans=True
    )
    assert result.report.ok and not result.report.files[0].npu.fallbacks
    ports = open_file(result.files["ethos-u55"]).metadata.outputs
    assert [(port.axis, port.scale < 0.01) for port in ports] == [(1, False), (1, True)]
    assert "OUTPUT_1_PART_OF" in next(tmp_path.glob("*_model.h")).read_text()
    again = edge8.write(tmp_path / "yolo.ethos-u55.plan.json", tmp_path / "again")
    assert again.read_bytes() == result.files["ethos-u55"].read_bytes()


@pytest.mark.parametrize("labels", ["coco.json", "yolo"])
def test_the_map_is_the_coco_evaluators(labels, squares):
    model, pictures, folder = squares
    report = edge8.compare(model, model, pictures, labels=folder / labels)
    runner, rows = open_file(model), []
    for index in range(60):
        canvas = Image.new("RGB", (96, 96), (114,) * 3)
        canvas.paste(
            Image.open(pictures / f"{index}.png").resize((96, 48), Image.BILINEAR), (0, 24)
        )
        y = runner.run({"input": np.asarray(canvas, "f4").transpose(2, 0, 1)[None] / 255})[0][0]
        for kind, anchor in np.argwhere(y[4:] > 0.001):  # neighbours overlap by 0.6, and so stay
            x, v, width, height = 2 * (y[:4, anchor] - [0, 24, 0, 0])
            box = [x - width / 2, v - height / 2, width, height]
            rows.append(
                {
                    "image_id": index,
                    "category_id": 5 + kind,
                    "bbox": box,
                    "score": y[4 + kind, anchor],
                }
            )
    truth = COCO(folder / "coco.json")
    evaluation = COCOeval(truth, truth.loadRes(rows), "bbox")
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    assert 0.3 < evaluation.stats[0] < 0.95
    assert report.files[0].fidelity.accuracy.value.value == pytest.approx(
        100 * evaluation.stats[0], abs=0.2
    )  # ties fall otherwise


def layouts():
    """One sure box of class 1 among many of nothing, as each kind of detector gives it."""
    random = np.random.default_rng(0)
    centred, scores = random.uniform(0.1, 0.4, (600, 4)), random.uniform(0, 0.01, (600, 3))
    centred[7], scores[7] = (0.5, 0.4, 0.2, 0.4), (0, 0.9, 0)
    corners = np.hstack([centred[:, :2] - centred[:, 2:] / 2, centred[:, :2] + centred[:, 2:] / 2])
    best, kinds, logits = scores.max(1), scores.argmax(1), np.log(scores + 1e-9) + 5
    top = np.argsort(-best)[:20]
    yield [np.hstack([100 * centred, scores]).T]
    yield [np.column_stack([100 * centred, best, np.eye(3)[kinds] * 0.99 + 0.001])]
    yield [np.column_stack([100 * corners, best, kinds])[top]]
    yield [np.column_stack([logits, np.full(600, 3)]), centred]
    yield [logits - 4, centred]
    yield [100 * corners[top], kinds[top].astype(int), best[top]]


@pytest.mark.parametrize("outputs", [*layouts()])
def test_each_layout_of_boxes_is_read(outputs):
    outputs = [y[None].astype("f4" if y.dtype.kind == "f" else y.dtype) for y in outputs]
    task = Detection(Evidence([outputs], ["a", "b", "c"]))
    boxes = task.over(task.read(outputs, {"x": np.zeros((1, 3, 100, 100))}), 0.3)
    np.testing.assert_allclose(boxes.corners, [[0.4, 0.2, 0.6, 0.6]], atol=1e-5)
    assert boxes.classes == [1]


def test_lost_and_invented_boxes_make_a_file_poor(tmp_path):
    x = np.tile(next(layouts())[0], (40, 1, 1))
    x[:, :2] += np.random.default_rng(0).uniform(0, 300, (40, 2, 600))
    x[:, 4, 9], change = 0.8, np.zeros((7, 600))
    change[4, 9], change[6, 11] = -0.7, 0.6
    report = compared(tmp_path, x, change, task="detection")
    assert report.files[0].fidelity.kept.detail == "40 kept, 40 lost, 40 invented"
    assert report.files[0].verdict == "poor"


def test_segmentation(tmp_path):
    x = normal(40, 3, 8, 8)
    (masks := tmp_path / "masks").mkdir()
    for index, classes in enumerate(x.argmax(1).astype("u1")):
        Image.fromarray(classes.repeat(2, 0).repeat(2, 1)).save(masks / f"{index:02}.png")
    change = np.reshape([0, 0.2, 0], (3, 1, 1))
    found = compared(tmp_path, x, change, task="segmentation", labels=masks).files[0].fidelity
    a, b = x.argmax(1), (x + change).argmax(1)
    each = np.array([[((a == c) & (b == c)).sum(), ((a == c) | (b == c)).sum()] for c in range(3)])
    assert found.kept.value.value == pytest.approx(100 * np.divide(*each[1:].sum(0)))
    assert found.accuracy.drop.value == pytest.approx(100 - 100 * np.divide(*each.T).mean())


def test_text(tmp_path):
    codes = np.array([[0, 1, 1, 0, 1, 2], [0, 2, 2, 0, 3, 0]] * 20)
    x, change = 5 * np.eye(4)[codes] + normal(40, 6, 4) / 2, np.zeros((6, 4))
    change[4, 1] = 20
    (tmp_path / "letters.txt").write_text("a\nb\nc\n")
    (tmp_path / "lines.txt").write_text("aab\nbc\n" * 20)
    settings = {"labels": tmp_path / "lines.txt", "classes": tmp_path / "letters.txt"}
    report = compared(tmp_path, x, change, task="text", budget=edge8.Budget(max_drop=5), **settings)
    found = report.files[0].fidelity
    assert (found.kept.value.value, found.accuracy.value.value) == (50, 20)
    assert (found.task.worst[0].reference.caption, found.task.worst[0].file.caption) == ("bc", "ba")
    assert "character error rate is 20.00 points" in report.files[0].shortfalls[0].message


def test_regression_multi_label_embedding_and_image(tmp_path):
    x = normal(60, 2) * [1, 100]
    found = compared(tmp_path, x, 0.1, task="regression", labels=x + 0.3).files[0].fidelity
    assert found.kept.value.value == pytest.approx(100 - 1 / x[:, 0].var(), abs=1e-3)
    assert found.accuracy.drop.value == pytest.approx(-5 / x[:, 0].var(), abs=1e-3)

    x = normal(60, 5)
    found = compared(tmp_path, x, 0.3, task="multi-label", labels=x > 0).files[0].fidelity
    assert found.kept.value.value == pytest.approx(100 * np.mean((x > 0) == (x > -0.3)))
    f1 = np.mean(200 * (x > 0).sum(0) / ((x > 0).sum(0) + (x > -0.3).sum(0)))
    assert found.task.labelled[1].value.value == pytest.approx(f1)

    near, far = (
        compared(tmp_path, x, c, task="embedding").files[0].fidelity.kept for c in (0.0, 2.0)
    )
    assert near.value.value == 100 > 90 > far.value.value

    x = np.random.default_rng(0).uniform(0, 0.9, (40, 3, 8, 8))
    report = compared(tmp_path, x, 0.01, task="image", budget=edge8.Budget(min_agreement=41))
    assert report.files[0].fidelity.kept.value.value == pytest.approx(40, abs=0.01)
    assert report.files[0].verdict == "budget missed"


def test_a_task_that_does_not_suit_is_refused_and_no_task_mentions_the_flag(tmp_path):
    with pytest.raises(edge8.Edge8Error, match="--task segmentation needs"):
        compared(tmp_path, normal(40, 3), 0.1, task="segmentation")
    assert "--task" in str(compared(tmp_path, normal(40, 3), 0.01))


def test_your_own_metric_has_an_interval(tmp_path):
    def mean(run, samples):
        return np.mean([run(feed)[0] for feed in samples.batches(1)])

    x = normal(100, 1)
    found = compared(tmp_path, x, 0.0, budget=edge8.Budget(metric=mean)).files[0].metric_range
    assert found.value == pytest.approx(x.mean())
    assert 0.5 < (found.high - found.value) / (2 * x.std() / 10) < 2


@pytest.mark.parametrize("target", ["onnxruntime", "litert", "tflite-micro"])
def test_int16_boundaries_and_unlike_columns(target):
    model, x = Program(lambda x, layer: layer(x), nn.Linear(8, 3)).eval(), normal(80, 8)
    model.layers[0].weight.data[0] *= 1000
    result = edge8.quantize(model, x, target, io="int16")
    runner = open_file(result.files[target])
    assert result.report.ok and len(runner.metadata.outputs) == 2
    assert {slot.stored.dtype.name for slot in (*runner.input_slots, *runner.output_slots)} == {
        "int16"
    }
