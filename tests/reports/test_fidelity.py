import tracemalloc
from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest
from onnx import helper
from report_cases import rows, samples_of, save_model

from edge8.exporters.boundary import TensorSpec
from edge8.exporters.errors import Edge8Error
from edge8.exporters.runtimes.open import open_file
from edge8.reports.metrics import intervals
from edge8.reports.metrics.budget import Budget, shortfalls
from edge8.reports.metrics.parts import find_parts
from edge8.reports.metrics.tally import Tally
from edge8.reports.metrics.verdict import judged


def tally(references, results, labels=None, parts=(), shape=(), feed=None, names=()):
    count = len(references[0])
    specs = [TensorSpec((*names, *"abc")[i], shape, y.dtype) for i, y in enumerate(references)]
    running = Tally(specs, samples_of(np.zeros(count), labels), parts)
    running.add({"x": np.zeros(count)} | (feed or {}), references, results)
    return running.result()


def missed(fidelity, budget=None, **figures):
    budget = budget or Budget()
    faults = judged(budget, fidelity, shortfalls(budget, fidelity, **figures))
    return [fault.limit for fault in faults if fault.limit != "unproven"]


LOGITS = 4 * rows(200)
NOISY = LOGITS + 0.4 * rows(200, seed=1)


def test_figures_equal_those_of_the_whole_arrays():
    labels = np.where(np.arange(200) % 4, LOGITS.argmax(-1), 0)
    found = tally([LOGITS, LOGITS], [NOISY, LOGITS + 2 * (NOISY - LOGITS)], labels)
    sqnr = 10 * np.log10(np.square(LOGITS).sum() / np.square(LOGITS - NOISY).sum())
    norms = np.linalg.norm(LOGITS, axis=-1) * np.linalg.norm(NOISY, axis=-1)
    assert found.outputs[0].sqnr.value == pytest.approx(sqnr, abs=1e-4)
    assert found.sqnr.value == pytest.approx(sqnr - 6.0206, abs=1e-3)
    assert found.cosine.value == pytest.approx(((LOGITS * NOISY).sum(-1) / norms).mean())
    assert found.largest_error == pytest.approx(2 * abs(LOGITS - NOISY).max(), rel=1e-4)
    same = LOGITS.argmax(-1) == NOISY.argmax(-1)
    assert found.agreement.value == pytest.approx(100 * same.mean())
    assert found.top1.value == pytest.approx(100 * (NOISY.argmax(-1) == labels).mean())
    assert found.drop.value == pytest.approx(found.float_top1.value - found.top1.value)
    assert not any(same[sample.index] for sample in found.changed_samples)
    worst = found.changed_classes[0]
    assert worst.lost == np.bincount(LOGITS.argmax(-1)[~same]).max()
    assert worst.chosen == (LOGITS.argmax(-1) == worst.index).sum()


def test_intervals_cover_the_truth_about_95_times_in_100():
    random = np.random.default_rng(0)
    covered, ones = np.zeros(3), np.ones(60)
    for _ in range(400):
        estimates = [
            (intervals.sqnr(random.gamma(4, 25, 60), random.gamma(4, 0.25, 60)), 20),
            (intervals.percent(random.random(60) < 0.9, ones), 90),
            (intervals.paired_drop(random.choice([-1, 0, 1], 60, p=[0.05, 0.85, 0.1]), ones), 5),
        ]
        covered += [estimate.low <= truth <= estimate.high for estimate, truth in estimates]
    assert ((covered > 0.92 * 400) & (covered < 0.99 * 400)).all()


def test_tokens_that_fail_together_count_as_one_sample():
    together = intervals.percent(np.r_[np.full(9, 64.0), 0], np.full(10, 64.0))
    alone = intervals.percent(np.r_[np.ones(9), 0], np.ones(10))
    assert together.low == pytest.approx(alone.low)


def test_memory_does_not_grow_with_the_outputs_seen():
    output = np.ones((1, 8, 20_000), "f4")
    running = Tally([TensorSpec("y", (), output.dtype)], samples_of(np.zeros(40)))
    tracemalloc.start()
    for _ in range(40):
        running.add({"x": np.zeros(1)}, [output.copy()], [output + 0.01])
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < output.nbytes


@pytest.mark.parametrize("kind", ["i8", "bool"])
def test_discrete_outputs_are_judged_by_equality(kind):
    decisions = (LOGITS[:, 0] > 0).astype(kind)
    changed = np.r_[decisions[:10] == 0, decisions[10:]].astype(kind)
    found = tally([decisions], [changed], labels=decisions.astype(int))
    assert (found.agreement.value, found.top1.value, missed(found)) == (95, 95, [])
    assert missed(tally([decisions], [(decisions == 0).astype(kind)])) == ["collapse"]
    assert tally([LOGITS, decisions], [NOISY, changed]).sqnr == tally([LOGITS], [NOISY]).sqnr


def test_agreement_of_an_embedding_is_no_collapse_but_that_of_scores_is():
    flat = 1 + 0.01 * rows(200)
    found = tally([flat], [flat + 0.02 * rows(200, seed=1)], labels=np.arange(200) % 2)
    assert found.agreement.value < 30
    assert (found.class_scores, missed(found)) == (False, ["poor"])  # on what varies
    assert missed(tally([LOGITS], [LOGITS + 1.7 * rows(200, seed=1)])) == ["collapse"]


def test_a_segmentation_map_has_its_classes_on_the_channel_axis():
    scores = LOGITS.reshape(25, 4, 8, 8)
    found = tally([scores], [NOISY.reshape(scores.shape)], labels=scores.argmax(1))
    assert found.float_top1.value == 100
    assert found.top1 == found.agreement


@pytest.mark.parametrize(
    "result",
    [np.full_like(LOGITS, 1000), np.where(np.eye(200, 32), np.nan, 1000 + LOGITS), 0 * LOGITS],
    ids=["stuck behind an offset", "NaN", "zero"],
)
def test_collapse_needs_no_budget(result):
    assert missed(tally([1000 + LOGITS], [result])) == ["collapse"]


def test_exact_zero_and_masked_outputs_are_sound():
    masked = np.where(np.eye(200, 32), -np.inf, LOGITS)
    found = tally([masked, 0 * LOGITS], [masked, 0 * LOGITS])
    assert (found.sqnr.value, missed(found)) == (intervals.EXACT_DB, [])


def test_lost_detections_count_as_error():
    found = tally([np.ones((1, 4, 6))], [np.ones((1, 3, 6))], shape=(1, "found", 6))
    assert found.sqnr.value == pytest.approx(6.02, abs=0.01)
    with pytest.raises(Edge8Error, match="same model"):
        tally([np.ones((1, 4, 6))], [np.ones((1, 3, 6))], shape=(1, 4, 6))


@pytest.mark.parametrize("labels", [np.zeros((200, 3), int), np.linspace(0, 1, 200)])
def test_labels_that_are_no_classes_give_no_top1_and_meet_no_limit_on_it(labels):
    found = tally([LOGITS], [NOISY], labels)
    assert (found.top1, missed(found, Budget(max_drop=50))) == (None, ["max_drop"])


def test_boxes_cannot_hide_the_loss_of_scores(tmp_path):
    nodes = [
        helper.make_node("Mul", ["x", "side"], ["boxes"]),
        helper.make_node("Sigmoid", ["x"], ["scores"]),
        helper.make_node("Concat", ["boxes", "scores"], ["joined"], axis=1),
        helper.make_node("Reshape", ["joined", "shape"], ["flat"]),
        helper.make_node("Transpose", ["flat"], ["y"], perm=[0, 2, 1]),
    ]
    weights = {"side": np.float32(200), "shape": [0, 4, 16]}
    path = save_model(tmp_path / "head.onnx", nodes, weights, ["batch", 2, 4, 4])
    [output] = open_file(path).run({"x": rows().reshape(-1, 2, 4, 4)})
    found = tally([output], [np.round(output / 5) * 5], parts=find_parts(ir.load(path)))
    boxes, scores = found.outputs[0].parts
    assert (boxes.name, scores.name) == ("boxes", "scores")
    assert min(found.sqnr.value, boxes.sqnr.value) > 35
    assert scores.sqnr.value == found.worst_sqnr == 0
    assert missed(found, Budget(min_sqnr=20)) == ["collapse", "min_sqnr"]


def test_each_limit_says_how_far_short_the_file_is():
    found = tally([LOGITS], [NOISY], labels=LOGITS.argmax(-1))
    figures = {"metric": 0.5, "ram": 1500, "flash": 2000}
    loose = Budget(15, 70, 30, 1500, 2000, print, 0.5)
    assert missed(found, loose, **figures) == []
    tight = shortfalls(Budget(30, 99, 1, 1000, 1999, print, 0.75), found, **figures)
    gaps = [30 - found.sqnr.value, 99 - found.agreement.value, found.drop.value - 1, 500, 1, 0.25]
    assert [shortfall.gap for shortfall in tight] == pytest.approx(gaps)
    assert tight[3].message == "RAM is 1,500 bytes, 500 bytes over --max-ram 1000"


def test_a_limit_that_cannot_be_measured_is_not_met():
    budget = Budget(max_drop=1, metric=print, min_metric=0)
    found = replace(tally([LOGITS], [NOISY]), drop=None)
    assert missed(found, budget, metric=float("nan")) == ["max_drop", "min_metric"]


@pytest.mark.parametrize(
    "limits", [{"min_agreement": 0.95}, {"min_sqnr": np.nan}, {"min_metric": 1}, {"max_ram": 0}]
)
def test_senseless_budgets_are_refused(limits):
    with pytest.raises(Edge8Error):
        Budget(**limits)


def test_an_offset_is_no_signal_and_each_column_has_its_own_spread():
    weather = np.float32([101325, 290]) + np.float32([300, 5]) * rows(200)[:, :2]
    stuck = weather * [1, 0] + [0, 290]
    found = tally([weather], [stuck.astype("f4")])
    assert found.sqnr.value > 80 and found.varying_sqnr == pytest.approx(0, abs=0.1)
    assert missed(found) == missed(found, Budget(min_sqnr=30)) == ["poor"]


def test_a_budget_that_holds_on_what_varies_overrides_poor():
    flat = 0.1 * rows(200)
    found = tally([flat], [flat + 0.03 * rows(200, seed=1)])
    assert (missed(found), missed(found, Budget(min_sqnr=8))) == (["poor"], [])


def test_rare_probabilities_are_not_judged_at_their_own_spread():
    scores = 1 / (1 + np.exp(-LOGITS - np.where(np.arange(LOGITS.shape[1]), 0, -20)))
    assert missed(tally([scores], [np.round(scores * 256) / 256])) == []


def test_a_few_ruined_samples_make_a_file_poor_whatever_the_mean():
    wide = np.tile(LOGITS, 8)
    result = np.where(np.arange(200)[:, None] < 6, 0.4 * wide, wide)
    found = tally([wide], [result])
    assert found.sqnr.value > 18 and found.ruined == pytest.approx(3)
    assert missed(found) == ["poor"]


def test_near_ties_do_not_count_against_a_file():
    tied = np.float32(np.eye(8)[0] * 9 + np.eye(8)[1] * 9) + 0.05 * rows(200)[:, :8]
    found = tally([tied], [tied + np.where(np.arange(8) < 2, 0.1 * rows(200, seed=1)[:, :8], 0)])
    assert found.agreement.value < 80 and found.clear_agreement.value == 100


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("probability", [False, True])
def test_agreement_comes_from_a_lone_score_and_never_from_a_state(order, probability):
    def score(z):
        return 1 / (1 + np.exp(-z)) if probability else z

    state, z = np.tile(LOGITS, 2), LOGITS[:, :1]
    outputs, flipped = [score(z), state][::order], [score(-z), state][::order]
    found = tally(outputs, flipped, feed={"before": state})
    assert found.agreement.value == 0 and found.outputs[0 if order == 1 else 1].cosine is None


def test_padded_positions_are_left_out():
    tokens, mask = LOGITS.reshape(40, 5, -1), np.tile([1, 1, 1, 0, 0], (40, 1))
    garbled = np.where(mask[..., None], tokens, -tokens)
    assert tally([tokens], [garbled], feed={"attention_mask": mask}).sqnr.value == 200
    assert tally([tokens], [garbled]).sqnr.value < 0
