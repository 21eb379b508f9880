"""Chooses the swaps by cost and sensitivity, like every other choice, and then measures them."""

import logging
from dataclasses import replace

import numpy as np
import torch

from edge8.calibration.pipeline import Pipeline, Selection
from edge8.calibration.precision.cost_model import LEFT_OF_A_SWAP
from edge8.calibration.swapping.refit import refit
from edge8.calibration.swapping.rewrite import swapped
from edge8.calibration.training.distil import Lessons
from edge8.exporters.graph.evaluate import Evaluator
from edge8.exporters.graph.nodes import module_of, name_of, op_of
from edge8.exporters.ops.function import function_of
from edge8.exporters.plan.choice import Swap
from edge8.exporters.targets.target import Target

log = logging.getLogger(__name__)

# Refitting holds a tensor of each batch at once: so many elements, and so many batches.
REFITTED_ELEMENTS, FEWEST_BATCHES, MOST_BATCHES = 64_000_000, 8, 96
# The swaps may take this share of the noise that is allowed. If they take more, fewer are tried.
MOST_SHARE, TRIES = 0.7, 3
WORTH_NAMING = 0.1


def saving_from_swaps(found: Selection) -> float | None:
    """The share of the time that swaps should save at the plan's price, if it is worth naming."""
    options, time = found.chosen.options, found.chosen.time
    curves = sum(option.time for node, option in options.items() if op_of(node) == "Activation")
    if curves <= WORTH_NAMING * time:
        return None
    chooser = found.pipeline.chooser(found.target, LEFT_OF_A_SWAP)
    saved = 1 - chooser.assign(found.chosen.price).time / time
    return saved if saved > WORTH_NAMING else None


def with_swaps(
    pipeline: Pipeline, target: Target, lessons: Lessons, allowed: float, hoped: float
) -> tuple[Pipeline, float] | None:
    """The pipeline of the model with stand-ins, and the noise that they add; None if none pays.

    The file may have the `allowed` noise, and before training the one `hoped` to be enough.
    """
    found, teacher, left = pipeline.statistics, lessons.teacher, LEFT_OF_A_SWAP
    count = np.clip(REFITTED_ELEMENTS // max(found.sizes.values()), FEWEST_BATCHES, MOST_BATCHES)
    for _ in range(TRIES):
        options = pipeline.frontier(target, left).within(hoped).options
        chosen = {node: option.stand_in for node, option in options.items() if option.stand_in}
        if not chosen:
            return None
        swaps = {name_of(node): stand_in for node, stand_in in chosen.items()}
        model = swapped(found.model, swaps)
        refit(model, found.model, swaps, [lessons.feed(number) for number in range(int(count))])
        run = torch.no_grad()(Evaluator(model, lessons.device).__call__)
        noise = np.mean([float(teacher.noise(run(f), teacher(f)[0], f)) for f in teacher.feeds])
        log.debug("%d swaps leave %.2f of the noise allowed", len(swaps), noise / allowed)
        if noise <= MOST_SHARE * allowed:
            record = tuple(
                dict.fromkeys(
                    Swap(module_of(node) or name_of(node), function_of(node).name, stand_in.name)
                    for node, stand_in in chosen.items()
                )
            )
            return pipeline.of(model, replace(pipeline.request, swaps=record)), float(noise)
        left *= float(np.clip(np.nan_to_num(2 * noise / (MOST_SHARE * allowed), nan=10), 2, 10))
    return None
