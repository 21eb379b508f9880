import numpy as np
import pytest
import torch
from small_networks import canonical, cnn, normal, pipeline_of, seeded, sqnr
from torch import nn

from edge8.calibration.swapping.candidates import FUNCTIONS, stand_ins
from edge8.calibration.swapping.refit import refit
from edge8.calibration.swapping.rewrite import swapped
from edge8.exporters.graph.checking import float_run
from edge8.exporters.graph.evaluate import Evaluator
from edge8.exporters.graph.nodes import op_of, operand
from edge8.exporters.ops.table import label_of
from edge8.exporters.targets.catalogue import find_target
from edge8.models import ACTIVATIONS, make_activation, swap_activations
from edge8.models.swapping import Rescaled

IMAGES = normal(24, 3, 16, 16)
FEEDS = [{"input": image[None]} for image in IMAGES]


class Joined(nn.Module):
    """Its activations meet in a sum, a join and a product, and one feeds a sigmoid."""

    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (
            nn.Conv2d(3, 8, 1),
            nn.Conv2d(8, 8, 3, padding=1),
            nn.Conv2d(16, 4, 1),
        )

    def forward(self, input):
        a = nn.functional.silu(self.a(3 * input))
        b = a + nn.functional.silu(self.b(a))
        return self.c(torch.cat([nn.functional.max_pool2d(b, 3, 1, 1), a * b.sigmoid()], 1))


def swaps_of(model, old, new):
    nodes = [node for node in model.graph if label_of(node) == old]
    return {node: next(s for s in stand_ins(node) if s.name == new) for node in nodes}


@pytest.mark.parametrize("new", ["gelu", "elu"])
@pytest.mark.parametrize(
    ("build", "chosen"),
    [
        (Joined, slice(1)),
        (Joined, slice(1, 2)),
        (Joined, slice(2)),
        (lambda: cnn(width=16), slice(4)),
    ],
)
def test_scales_and_shifts_fold_without_changing_the_stand_in(build, chosen, new):
    model = canonical(seeded(build), IMAGES)[0]
    swaps, seen = dict([*swaps_of(model, "silu", new).items()][chosen]), {}

    def stand_in(value, x):
        seen[value], node = x, value.producer()
        return swaps[node].around(FUNCTIONS[new])(seen[operand(node)]) if node in swaps else x

    folded = swapped(model, {node.name: swap for node, swap in swaps.items()})
    assert [*map(label_of, folded.graph)].count(new) == len(swaps) > 0
    assert sqnr(Evaluator(model)(FEEDS[0], stand_in)[0], float_run(folded)(FEEDS[0])[0]) > 90
    if build is not Joined:
        assert [*map(op_of, folded.graph)] == [*map(op_of, model.graph)]


def test_refitting_takes_back_most_of_the_error():
    model = canonical(cnn(width=16), IMAGES)[0]
    swaps = {node.name: swap for node, swap in swaps_of(model, "silu", "hardswish").items()}
    changed, fresh = swapped(model, swaps), {"input": normal(1, 3, 16, 16, seed=1)}
    before = sqnr(float_run(model)(fresh)[0], float_run(changed)(fresh)[0])
    refit(changed, model, swaps, FEEDS)
    assert sqnr(float_run(model)(fresh)[0], float_run(changed)(fresh)[0]) > before + 10


def test_a_layer_that_feels_its_activation_keeps_it():
    class Unequal(nn.Module):
        def __init__(self):
            super().__init__()
            self.felt, self.unfelt = (
                nn.Sequential(nn.Conv2d(3, 32, 1), nn.SiLU(), nn.Conv2d(32, 4, 1)) for _ in range(2)
            )

        def forward(self, x):
            return self.felt(x) + 1e-3 * self.unfelt(x)

    frontier = pipeline_of(seeded(Unequal), IMAGES).frontier(find_target("ethos-u55"), 1.0)
    found = {
        tuple(n.metadata_props["module"] for n, o in a.options.items() if o.stand_in)
        for a in frontier
    }
    assert {("unfelt.1",), ("felt.1", "unfelt.1")} <= found
    assert ("felt.1",) not in found


@pytest.mark.parametrize("name", sorted(ACTIVATIONS.keys() - {"gelu"}))
def test_any_activation_of_a_module_can_be_swapped(name):
    module = nn.Sequential(nn.Linear(4, 4), make_activation(name))
    if name in ("relu", "relu6"):
        module[1] = getattr(nn, type(module[1]).__name__)(inplace=True)
    new = (
        "gelu"
        if ACTIVATIONS[name].range[1] == np.inf
        else "relu6"
        if name != "relu6"
        else "sigmoid"
    )
    changed, x = swap_activations(module, new, name), torch.linspace(0, 8, 50)
    assert isinstance(changed[1], Rescaled)
    assert not isinstance(module[1], Rescaled)
    assert sqnr(ACTIVATIONS[name](x), changed[1](x).numpy()) > 15


def test_gates_and_kept_paths_stay():
    changed = swap_activations(module := cnn(width=16), "gelu", keep=["1"])
    assert [path for path, part in changed.named_modules() if isinstance(part, Rescaled)] == [
        "2.expand.2", "2.mix.1", "4"
    ]  # fmt: skip
    x = torch.tensor(IMAGES)
    assert sqnr(module(x).detach(), changed(x).detach().numpy()) > 25
    with pytest.raises(ValueError, match="no part called 'first'"):
        swap_activations(module, "gelu", keep=["first"])
    with pytest.raises(ValueError, match="no such activation"):
        swap_activations(module, "gelu", "mish")
