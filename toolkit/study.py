"""`edge8.study_activations`: what each activation costs in int8, measured."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from edge8.exporters.errors import Edge8Error
from edge8.exporters.targets.catalogue import DEFAULT_TARGETS, find_targets
from edge8.models.names import activation_names
from edge8.output import PathLike, check_writable, staged
from edge8.reports.study.study import Study, conduct

PAGE, RECORD = "activations.html", "activations.json"


def study_activations(
    targets: str | Sequence[str] = DEFAULT_TARGETS,
    activations: str | Sequence[str] = (),
    *,
    seeds: int = 3,
    out: PathLike | None = None,
) -> Study:
    """Measure the activations, all of them by default, alone and in a small trained network.

    With `out`, the study is also written there, as HTML and JSON.
    """
    names = [activations] if isinstance(activations, str) else [*dict.fromkeys(activations)]
    chosen = find_targets(targets)
    for target in chosen:
        target.require()
    if unknown := [name for name in names if name not in activation_names()]:
        known = ", ".join(activation_names())
        raise Edge8Error(f"{unknown[0]!r} is not an activation. Choose from: {known}.")
    if seeds < 1:
        raise Edge8Error(f"the study needs at least one seed, not {seeds}.")
    for name in (PAGE, RECORD) if out is not None else ():
        check_writable(Path(out or "", name))
    flags = [*(f"--target {t.name}" for t in chosen), *(f"--activation {name}" for name in names)]
    command = " ".join(["edge8 activations", *flags, f"--seeds {seeds}"])
    with TemporaryDirectory(prefix="edge8-") as scratch, torch.inference_mode(False):
        study = conduct(names or activation_names(), chosen, seeds, Path(scratch), command)
    if out is not None:
        with staged(out) as stage:
            (stage / PAGE).write_text(study.to_html(), "utf-8")
            (stage / RECORD).write_text(study.to_json(), "utf-8")
    return study
