"""An inspection as text for the terminal."""

import math
from collections.abc import Iterator, Sequence

from edge8.reports.health.record import LayerHealth, Symptom
from edge8.reports.render.terminal import aligned, printable

HEADER = "layer,op,dead,saturated,zeros,mean,std,slope,gradient,outlier,int8 dB"
MOST_ROWS = 40
MOST_OF_A_KIND = 5
LONGEST_NAME = 36


def table(layers: Sequence[LayerHealth], findings: Sequence[Symptom]) -> Iterator[str]:
    """Every layer; or, of many, those with findings and then activations spread along the model."""
    named = {finding.layer for finding in findings}
    chosen = list(layers)
    if len(layers) > MOST_ROWS:
        flagged = [layer for layer in layers if layer.name in named]
        others = [layer for layer in layers if layer.is_activation and layer.name not in named]
        shown = _spread(flagged, MOST_ROWS)
        shown |= _spread(others, MOST_ROWS - len(shown))
        chosen = [layer for layer in layers if layer.name in shown]
    yield from aligned([HEADER.split(","), *map(_row, chosen)])
    if len(chosen) < len(layers):
        yield f"{len(chosen)} of {len(layers)} layers are shown; the JSON has them all."


def remarks(findings: Sequence[Symptom]) -> Iterator[str]:
    for kind, alarm in dict.fromkeys((finding.kind, finding.alarm) for finding in findings):
        alike = [finding for finding in findings if (finding.kind, finding.alarm) == (kind, alarm)]
        yield f"\n{'ALARM' if alarm else 'Note'}: {kind}"
        yield from (printable(f"  {f.layer} {f.message}.") for f in alike[:MOST_OF_A_KIND])
        if len(alike) > MOST_OF_A_KIND:
            yield f"  ... and {len(alike) - MOST_OF_A_KIND} more."
        yield f"  {alike[0].remedy}"


def _spread(layers: Sequence[LayerHealth], count: int) -> set[str]:
    return {layers[i * len(layers) // count].name for i in range(count)} if layers else set()


def _row(layer: LayerHealth) -> list[str]:
    def cell(number: float | None, style: str, unit: str = "") -> str:
        return "-" if number is None else f"{number:{style}}{unit}"

    counted = layer.is_activation and layer.channels
    return [
        layer.name if len(layer.name) <= LONGEST_NAME else f"...{layer.name[3 - LONGEST_NAME :]}",
        layer.op.replace("Normalization", "Norm"),
        f"{len(layer.dead_channels)}/{layer.channels}" if counted else "-",
        cell(layer.saturated, ".0%"),
        cell(layer.sparsity, ".0%"),
        cell(layer.mean, ".2g") if layer.finite else "NaN",
        cell(layer.variance and math.sqrt(layer.variance), ".2g"),
        cell(layer.mean_slope, ".2f"),
        cell(layer.gradient, ".2g"),
        cell(layer.outlier_ratio, ".1f", "x"),
        cell(layer.int8_sqnr, ".0f"),
    ]
