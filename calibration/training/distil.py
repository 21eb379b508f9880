"""Trains a plan's weights, biases and ranges to give what the float model does, without labels."""

import hashlib
import logging
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from edge8.calibration.data.samples import Samples
from edge8.calibration.resources import ahead
from edge8.calibration.training.augment import augmented_batch
from edge8.calibration.training.loss import InnerLoss, Teacher, watching
from edge8.calibration.training.network import Network
from edge8.exporters.boundary import Feed
from edge8.exporters.progress import track

log = logging.getLogger(__name__)

# Adam's, by the parameter's name, where the noise is as large as the signal. They shrink with the
# noise's amplitude, for a step that helps a poor plan would ruin a good one.
RATES = {"growth": 6e-2, "balance": 0.2, "gain": 8e-3, "shift": 8e-3, "change": 2e-3}
# Adam's epsilon, in typical gradients. What the loss hardly feels would otherwise wander as far as
# the rest, and spoil the rare samples that do feel it.
DAMPING = 2.0
# Each step has this share in the running amplitude and epsilon.
SMOOTHING = 0.05
# The rates rise over so many steps, and then fall to zero.
WARM_UP = 20
# The layers' inputs count this many times as much as the outputs at first, and later a third of it.
HINT = 30.0
# A step takes at least so many samples.
FEWEST_SAMPLES = 4
# A round is saved this many times on the way.
CHECKPOINTS = 10


@dataclass(frozen=True)
class Lessons:
    """What a network is trained on. `size` is that of a batch. `folder` keeps the checkpoints."""

    teacher: Teacher
    samples: Samples
    size: int
    seed: int = 0
    device: str = "cpu"
    folder: Path | None = None

    @property
    def batches(self) -> int:
        """In one step."""
        return math.ceil(FEWEST_SAMPLES / self.size)

    def feed(self, *place: int) -> Feed:
        return augmented_batch(self.samples, self.size, np.random.default_rng([self.seed, *place]))


def distil(network: Network, lessons: Lessons, steps: range, total: int, pace: float = 1.0) -> None:
    """One round: these `steps` of the `total`, at `pace` times the rates."""
    network.to(lessons.device).train()
    teacher, hints = lessons.teacher, InnerLoss(lessons.teacher, network.spreads, lessons.device)
    named = [(name, p) for name, p in network.named_parameters() if p.numel()]
    groups = [
        {"params": own, "rate": rate}
        for kind, rate in RATES.items()
        if (own := [p for name, p in named if kind in name.split(".")])
    ]
    if not groups:
        return
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), fused=True)
    checkpoint = _Checkpoint(network, optimizer, lessons, (steps, total, pace))
    left = range(checkpoint.resume() or steps.start, steps.stop)

    def taught(step: int) -> list[tuple[Feed, Any]]:
        feeds = [lessons.feed(step, number) for number in range(lessons.batches)]
        return [(feed, teacher(feed)) for feed in feeds]

    def losses(step: int, batches: list[tuple[Feed, Any]]) -> Iterator[Tensor]:
        """Roots, so that a few bad samples do not steer every step: with the hints, and without."""
        simulator, weight = network(), HINT * (1 - step / total / 1.5)
        for feed, (exact, inner) in batches:
            ours, seen = watching(simulator, feed, hints.watched)
            noise = teacher.noise(ours, exact, feed) + 1e-12
            yield torch.stack([noise + weight * hints(seen, inner), noise]).sqrt()

    title = f"Training, steps {left.start + 1} to {left.stop} of {total}"
    with ahead(taught, left, 1) as lessons_ahead:
        for step, batches in zip(track(left, title, len(left)), lessons_ahead, strict=True):
            optimizer.zero_grad()
            loss, amplitude = torch.stack([*losses(step, batches)]).mean(0)
            if loss.requires_grad:
                loss.backward()
            gradients = [p.grad for _, p in named if p.grad is not None]
            if torch.nn.utils.get_total_norm(gradients).isfinite():
                share = min((step - steps.start + 1) / WARM_UP, (steps.stop - step) / len(steps))
                _set_rates(optimizer, pace * share, min(amplitude.item(), 1))
                optimizer.step()
            if (steps.stop - step - 1) % math.ceil(len(steps) / CHECKPOINTS) == 0:
                checkpoint.save(step + 1)


def _set_rates(optimizer: torch.optim.Optimizer, share: float, amplitude: float) -> None:
    for group in optimizer.param_groups:  # which a checkpoint saves
        gradients = [p.grad for p in group["params"] if p.grad is not None]
        count = sum(gradient.numel() for gradient in gradients)
        typical = float(torch.nn.utils.get_total_norm(gradients)) / math.sqrt(count or 1)
        weight = SMOOTHING if "amplitude" in group else 1
        for name, now in {"amplitude": amplitude, "eps": DAMPING * typical + 1e-12}.items():
            group[name] = (1 - weight) * group.get(name, now) + weight * now
        group["lr"] = share * group["rate"] * group["amplitude"]


class _Checkpoint:
    """Its name is a digest of all that decides the round, so no other run takes it up."""

    def __init__(
        self, network: Network, optimizer: torch.optim.Optimizer, lessons: Lessons, settings: object
    ) -> None:
        self._network, self._optimizer, self._path = network, optimizer, None
        if lessons.folder:
            encodings = [(choice.reads, choice.writes) for choice in network.start.choices.values()]
            digest = hashlib.sha256(repr((settings, lessons.seed, encodings)).encode())
            digest.update(lessons.samples.digest().encode())
            for x in (*network.parameters(), *network.buffers()):
                digest.update(x.detach().cpu().numpy().tobytes())
            self._path = lessons.folder / f"{digest.hexdigest()[:16]}.pt"

    def resume(self) -> int | None:
        """The step that is next, if any was saved."""
        if not (self._path and self._path.exists()):
            return None
        try:
            saved = torch.load(self._path, "cpu", weights_only=True)
        except Exception:  # torch has no one class for a damaged file
            log.warning("%s is damaged, so its round starts again.", self._path)
            return None
        self._network.load_state_dict(saved["network"])
        self._optimizer.load_state_dict(saved["optimizer"])
        log.info("Training resumes after step %d.", saved["step"])
        return int(saved["step"])

    def save(self, step: int) -> None:
        if self._path:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            state = {
                "network": self._network.state_dict(),
                "optimizer": self._optimizer.state_dict(),
            }
            torch.save(state | {"step": step}, partial := self._path.with_suffix(".partial"))
            partial.replace(self._path)
