"""Every form, on every input code, through the written file on the real runtime."""

from dataclasses import replace

import numpy as np
import pytest

from edge8.exporters.errors import Edge8Error
from edge8.exporters.ops.function import Function, spelling
from edge8.exporters.plan.choice import Form, Step
from edge8.exporters.plan.encoding import Encoding
from edge8.exporters.plan.forms.catalogue import FORMS, check_usable, offers
from edge8.exporters.runtimes.vela import compile_for_ethos
from edge8.exporters.targets.catalogue import TARGETS
from edge8.exporters.targets.target import Board
from edge8.models.catalogue import ACTIVATIONS
from edge8.reports.study.bench import Bench, Case
from edge8.reports.study.staircases import function_named

RANGES = [(-0.1, 0.1), (-1, 1), (-8, 8), (-50, 50), (-10, 1), (-1, 20)]
INTEGER_ONLY = [name for name, target in TARGETS.items() if target.wide_bits]


def custom(*links):
    names = ["x", *(f"t{i}" for i in range(len(links)))]
    steps = (Step(names[i + 1], op, (names[i], *rest)) for i, (op, *rest) in enumerate(links))
    return Function("custom", tuple(steps))


FUNCTIONS = {
    **{name: function_named(name) for name in ACTIVATIONS if spelling(name, 0.0)},
    "swish": Function("swish", spelling("swish", 1.702)),
    "elu 0.5": Function("elu", spelling("elu", 0.5)),
    "leaky_relu 0.2": Function("leaky_relu", spelling("leaky_relu", 0.2)),
    "softsign": custom(("Softsign",)),
}


def errors(cases, target, folder, compiled=True):
    """Each case's worst difference from the exactly rounded function, in codes."""
    bench = Bench(cases, target, folder / "cases")
    if target.npu and compiled:
        assert compile_for_ethos(bench.path, target, Board(), folder).cpu_ops == ()
    if target.wide_bits and target.suffix == ".tflite":
        assert {op.kernel for op in bench.open().placement()} <= {"integer", "other"}
    return [int(abs(y - case.exact).max()) for case, y in zip(cases, bench.codes(), strict=True)]


@pytest.mark.parametrize("name", TARGETS)
def test_each_form_keeps_its_bound_and_one_is_accurate(name, tmp_path):
    target, limits = TARGETS[name], {}
    for label, function in FUNCTIONS.items():
        for span in RANGES:
            whole = Case.over(function, *span)
            accurate = whole.accurate(target)
            assert accurate.bound <= (2 if target.wide_bits else 1), (label, span)
            limits |= {(label, span, c.form_name): c for c in (*whole.choices(target), accurate)}
    found = dict(zip(limits, errors([*limits.values()], target, tmp_path), strict=True))
    assert {key: error for key, error in found.items() if error > limits[key].bound} == {}


@pytest.mark.parametrize("name", TARGETS)
def test_every_form_that_a_target_lists_runs(name, tmp_path):
    """A plan passes over a form while a faster one is as good, but it may need it one day."""
    target, cases = TARGETS[name], []
    for form in target.narrow_forms:
        wholes = (Case.over(function, -7, 7) for function in FUNCTIONS.values())
        built = ((case, FORMS[form](case.function, case.reads, case.writes)) for case in wholes)
        cases.append(next(replace(c, form=Form(form, s)) for c, s in built if s is not None))
    found = zip(cases, errors(cases, target, tmp_path), strict=True)
    assert [case.form_name for case, error in found if error > case.bound] == []


@pytest.mark.parametrize("name", INTEGER_ONLY)
def test_16_bits_are_far_more_accurate_than_8(name, tmp_path):
    target = TARGETS[name]
    spans = [(-8, 8)] if name == "qnn" else [(-8, 8), (-300, 300)]
    wholes = [Case.over(f, *span, bits=16) for f in FUNCTIONS.values() for span in spans]
    cases = [whole.choices(target)[-1] for whole in wholes]
    found = zip(cases, errors(cases, target, tmp_path), strict=True)
    limits = {"custom": 256}  # a step of int8; the catalogue keeps to a quarter of one
    assert [(c.function.name, e) for c, e in found if e > limits.get(c.function.name, 64)] == []


@pytest.mark.parametrize("name", ["litert", "tflite-micro", "ethos-u85", "onnxruntime"])
def test_a_lookup_keeps_a_large_tensor_in_order(name, tmp_path):
    whole = Case.over(FUNCTIONS["softsign"], -4, 4)
    steps = FORMS["lookup"](whole.function, whole.reads, whole.writes)
    case = replace(whole, form=Form("lookup", steps))
    bench = Bench([case], TARGETS[name], tmp_path / "large", (1, 7, 31, 33))
    exact = case.exact[case.reads.encode(bench.feed["x0"]).astype(int) + 128]
    assert np.array_equal(bench.codes()[0], exact.ravel())


def test_an_npu_gets_its_one_table_where_it_has_one():
    for name in ("gelu", "gelu_tanh", "hardswish", "elu", "leaky_relu"):
        assert len(Case.over(FUNCTIONS[name], -8, 8).fastest(TARGETS["ethos-u55"]).form.steps) == 1


def test_litert_fuses_every_activation_of_the_catalogue(tmp_path):
    cases = [
        Case.over(function_named(n), -8, 8).fastest(TARGETS["litert"])
        for n in FUNCTIONS.keys() & ACTIVATIONS
    ]
    assert {case.form_name for case in cases} == {"saturate", "fused table", "fused gate"}
    placed = Bench(cases, TARGETS["litert"], tmp_path / "fused").open().placement()
    assert all(op.delegated for op in placed)


def test_a_gate_is_fitted_to_the_range():
    def factor(span):
        case = Case.over(FUNCTIONS["gelu"], *span)
        return FORMS["sigmoid gate"](case.function, case.reads, case.writes)[0].operands[1]

    # Near zero the best factor is the one that matches the slope: 4/√(2π).
    assert factor((-0.1, 0.1)) == pytest.approx(1.596, abs=0.002)
    assert factor((-8, 8)) == pytest.approx(1.77, abs=0.03)


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("op", ["Sqrt", "Log", "Reciprocal", "Sign", "Exp"])
def test_gaps_poles_and_jumps_are_no_cause_for_refusal(op, bits):
    reads, writes = Encoding.covering(-4, 4, bits), Encoding.covering(-3, 3, bits)
    assert offers(TARGETS["ethos-u55"], custom((op,)), reads, writes)[-1].error < 2**bits / 128


def test_a_function_that_no_form_follows_is_refused_with_the_error():
    case = Case.over(custom(("Mul", 20.0), ("Sin",)), -8, 8)
    arguments = case.function, case.reads, case.writes, "wave"
    with pytest.raises(Edge8Error, match=r"wave: ethos-u55 has no .* off by [\d.]+, which is \d+%"):
        check_usable(TARGETS["ethos-u55"], *arguments)
    check_usable(TARGETS["ethos-u85"], *arguments)


@pytest.mark.parametrize("name", ["litert", "tflite-runtime", "tflite-micro", "ethos-u55"])
def test_bounds_hold_on_odd_ranges(name, tmp_path):
    """One-sided, tiny and vast inputs, and outputs that clip or have room to spare."""
    random, cases = np.random.default_rng(0), []
    for function in FUNCTIONS.values():
        for _ in range(12):
            low, high = map(float, 10 ** random.uniform(-3, 3, 2) * (random.random(2) > 0.15))
            whole = Case.over(function, -low, high)
            ends = np.array([whole.writes.low, whole.writes.high]) * 2 ** random.uniform(-4, 1, 2)
            cases += replace(whole, writes=Encoding.of_constant(ends)).choices(TARGETS[name])[:3]
    found = zip(cases, errors(cases, TARGETS[name], tmp_path, compiled=False), strict=True)
    assert [
        (c.function.name, c.form_name, e, c.bound, c.reads, c.writes)
        for c, e in found
        if e > c.bound
    ] == []
