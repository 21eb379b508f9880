"""Judges the figures, by limits that healthy networks pass."""

import math
from collections.abc import Iterator, Sequence
from itertools import takewhile

from edge8.reports.health.record import LayerHealth, Symptom

DEAD_SHARE = 0.25
# On fewer samples than this, a channel that fires seldom cannot be told from a dead one.
ENOUGH_SAMPLES = 32
SATURATED_SHARE = 0.5
VANISHED_GRADIENT = 1e-3
VARIANCE_DRIFT = 1e3
MEAN_OVER_DEVIATION = 10.0
OUTLIER_ALARM = 16.0
HARD_SQNR = 20.0


def judge(layers: Sequence[LayerHealth], samples: int) -> Iterator[Symptom]:
    if broken := next((layer for layer in layers if not layer.finite), None):
        yield Symptom(
            "not finite",
            broken.name,
            "is the first layer whose values overflow or are NaN",
            "Check this layer's weights and the data. In training, lower the learning rate.",
        )
    # Outputs have whatever scale their task gives them.
    hidden = [layer for layer in layers if not layer.is_output]
    for layer in layers:
        yield from [*_saturated(layer)] or _dead(layer, samples)
    yield from _vanishing(layers)
    unbounded = [layer for layer in hidden if layer.is_activation and layer.saturated is None]
    yield from _variance_drift(unbounded)
    for layer in unbounded:
        yield from _mean_drift(layer)
    for layer in sorted(hidden, key=lambda layer: -(layer.outlier_ratio or 0)):
        yield from _outliers(layer)
    for layer in sorted(layers, key=lambda layer: layer.int8_sqnr or 0):
        yield from _difficulty(layer)


def _dead(layer: LayerHealth, samples: int) -> Iterator[Symptom]:
    dead, certain = len(layer.dead_channels), samples >= ENOUGH_SAMPLES
    if layer.channels and dead >= DEAD_SHARE * layer.channels:
        yield Symptom(
            "dead channels",
            layer.name,
            f"has {dead} of {layer.channels} channels ({dead / layer.channels:.0%}) dead on every "
            "sample",
            "Lower the learning rate or use leaky_relu; in a finished model, prune these channels."
            if certain
            else f"Inspect {ENOUGH_SAMPLES} samples or more: these channels may only fire seldom.",
            alarm=certain,
        )


def _saturated(layer: LayerHealth) -> Iterator[Symptom]:
    if (layer.saturated or 0) > SATURATED_SHARE:
        yield Symptom(
            "saturated",
            layer.name,
            f"has {layer.saturated:.0%} of its inputs where {layer.op} is flat",
            "Check the scale of the data, normalise before this layer, or initialise with Xavier.",
            alarm=not layer.is_output,  # there it may only be confidence
        )


def _variance_drift(layers: Sequence[LayerHealth]) -> Iterator[Symptom]:
    """Only drift that lasts to the end counts: a side branch may have a scale of its own."""
    for op in dict.fromkeys(layer.op for layer in layers):
        alike = [layer for layer in reversed(layers) if layer.op == op]
        if drifted := [*takewhile(_has_drifted, alike)]:
            first, last = drifted[-1], drifted[0]
            yield Symptom(
                "variance drift",
                first.name,
                f"has {first.variance_drift:.2g} times the variance of the first {op}"
                + f", and {last.name} has {last.variance_drift:.2g} times" * (last is not first),
                "Initialise to suit the activation (edge8.models.initialise), or normalise.",
            )


def _has_drifted(layer: LayerHealth) -> bool:
    return not 1 / VARIANCE_DRIFT < (layer.variance_drift or 1) < VARIANCE_DRIFT


def _mean_drift(layer: LayerHealth) -> Iterator[Symptom]:
    if (
        offset := abs(layer.mean or 0) / math.sqrt(layer.variance or math.inf)
    ) > MEAN_OVER_DEVIATION:
        message = f"has a mean of {layer.mean:.3g}, {offset:.0f} standard deviations from zero"
        yield Symptom("mean drift", layer.name, message, "Centre the data, and check the biases.")


def _outliers(layer: LayerHealth) -> Iterator[Symptom]:
    if (ratio := layer.outlier_ratio or 0) > OUTLIER_ALARM:
        channels = layer.outlier_channels
        listed = ", ".join(map(str, channels[:4])) + " and more" * (len(channels) > 4)
        yield Symptom(
            "outlier channels",
            layer.name,
            f"peaks at {ratio:.0f} times its median channel, in channel"
            f"{'s' * (len(channels) > 1)} {listed}",
            "One int8 scale leaves the other channels few steps. Weight decay restrains outliers.",
        )


def _difficulty(layer: LayerHealth) -> Iterator[Symptom]:
    if layer.int8_sqnr is not None and layer.int8_sqnr < HARD_SQNR:
        yield Symptom(
            "hard for int8",
            layer.name,
            f"would by itself hold the output to an estimated {layer.int8_sqnr:.0f} dB in int8",
            "Expect such a layer to need 16 bits or float; edge8 quantize measures the real loss.",
        )


def _vanishing(layers: Sequence[LayerHealth]) -> Iterator[Symptom]:
    """Only a starved run from the input counts: a side branch may be meant to get little."""
    if starved := [*takewhile(_is_starved, layers)]:
        first, others = starved[0], len(starved) - 1
        yield Symptom(
            "vanishing gradient",
            first.name,
            f"gets {first.gradient:.1g} of the strongest layer's gradient"
            + f", and up to {starved[-1].name} none gets {VANISHED_GRADIENT}" * bool(others),
            "Use an activation that does not saturate, a matching initialiser, or residual paths.",
        )


def _is_starved(layer: LayerHealth) -> bool:
    return layer.gradient is not None and layer.gradient < VANISHED_GRADIENT
