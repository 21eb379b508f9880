"""Checks that labels suit the model, for a top-1 from other labels would mean nothing."""

import logging
from dataclasses import replace

from edge8.calibration.data.samples import Samples
from edge8.exporters.errors import Edge8Error
from edge8.exporters.runtimes.runner import Runner
from edge8.reports.metrics.budget import Budget
from edge8.reports.metrics.tally import Tally, side_by_side
from edge8.reports.tasks.task import Task
from edge8.reports.tasks.values import Classification

log = logging.getLogger(__name__)

# So many samples show whether the float model does better than chance.
CHECKED = 64


def with_true_labels(
    samples: Samples, reference: Runner, budget: Budget, option: str, task: Task | None = None
) -> Samples:
    """Labels that do not suit are an error if the user named them or set a limit on them."""
    if samples.truth or (
        task and task.decisive and samples.labels is not None and samples.labels_named
    ):
        _check_truth(samples, reference, task)
    elif task and not isinstance(task, Classification):  # sub-folders, or a column of classes
        samples = replace(samples, labels=None, classes=())
    if samples.labels is not None and (fault := _fault(samples, reference)):
        if samples.labels_named or budget.max_drop is not None:
            raise Edge8Error(
                f"the labels do not suit the model: {fault}. Give each sample's class, counted "
                "from 0 as the model's outputs are, and check the preprocessing."
            )
        log.warning("The labels in the data are not used: %s.", fault)
        samples = replace(samples, labels=None, classes=(), dropped_labels=fault)
    budget.check_labels(samples, option)
    return samples


def _check_truth(samples: Samples, reference: Runner, task: Task | None) -> None:
    if task is None or not task.labelled:
        raise Edge8Error("the labels are not class numbers. Say what they are for with --task.")
    chosen = samples.spread(CHECKED)
    readings = [task.read(reference.run(feed), feed) for feed in chosen.batches(1)]
    try:
        task.fit_labels(readings, [*map(chosen.truth_of, range(len(chosen)))])
    except LookupError as fault:
        raise Edge8Error(f"the labels do not suit the model: {fault}.") from None


def _fault(samples: Samples, reference: Runner) -> str | None:
    assert samples.labels is not None
    tally = Tally(reference.outputs, chosen := samples.spread(CHECKED))
    for feed, expected, _ in side_by_side(reference, [], chosen, "Checking labels"):
        tally.add(feed, expected, expected)
    decisions = tally.decisions
    if not decisions.is_labelled:
        return "no output gives one class for each sample"
    if (count := decisions.classes) and samples.classes and len(samples.classes) != count:
        return f"there are {len(samples.classes)} sub-folders, and the model has {count} classes"
    if count and (top := int(samples.labels.max())) >= count:
        return f"they go up to {top}, and the model's classes up to {count - 1}"
    if level := decisions.at_chance():
        return f"the float model gives only {level.value:.0f}% of them, as by chance"
    return None
