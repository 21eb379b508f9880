"""What ONNX's Resize computes: along each axis, a weighted sum of a few neighbours."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import onnx

from edge8.exporters.boundary import Array
from edge8.exporters.runtimes.ort_session import OrtSession
from edge8.exporters.runtimes.quiet import quiet
from edge8.exporters.runtimes.session import Settings


@dataclass(frozen=True)
class Taps:
    """`result[i] = Σ weights[i, k] · source[indices[i, k]]`"""

    indices: Array
    weights: Array

    def same_as(self, other: Taps) -> bool:
        """Whether each result comes from the same place, with as many taps."""
        places = [(taps.indices * taps.weights).sum(1) for taps in (self, other)]
        return self.indices.shape == other.indices.shape and bool(
            np.abs(places[0] - places[1]).max() < 1e-5
        )


@dataclass(frozen=True)
class Resampling:
    """The attributes of a Resize."""

    mode: str = "nearest"
    coordinate_transformation_mode: str = "half_pixel"
    nearest_mode: str = "round_prefer_floor"
    antialias: int = 0
    exclude_outside: int = 0
    cubic_coeff_a: float = -0.75
    extrapolation_value: float = 0.0
    keep_aspect_ratio_policy: str = "stretch"
    axes: Sequence[int] = ()

    def by_axis(
        self, shape: Sequence[int], scales: Sequence[float], sizes: Sequence[int]
    ) -> dict[int, Taps]:
        """The taps of each axis that changes. One of `scales` and `sizes` is empty."""
        axes = [axis % len(shape) for axis in self.axes or range(len(shape))]
        lengths = [shape[axis] for axis in axes]
        if sizes:
            scales = [size / length for size, length in zip(sizes, lengths, strict=True)]
            if pick := {"not_larger": min, "not_smaller": max}.get(self.keep_aspect_ratio_policy):
                scales = [pick(scales)] * len(axes)
                sizes = [int(scales[0] * length + 0.5) for length in lengths]
        else:
            sizes = [int(np.float32(s * n)) for s, n in zip(scales, lengths, strict=True)]
        return {
            axis: self.taps(length, size, scale)
            for axis, length, size, scale in zip(axes, lengths, sizes, scales, strict=True)
            if scale != 1 or self.coordinate_transformation_mode == "tf_crop_and_resize"
        }

    def taps(self, length: int, size: int, scale: float) -> Taps:
        places = self._places(length, size, scale)[:, None]
        if self.mode == "nearest":
            rule = self.coordinate_transformation_mode, self.nearest_mode
            return Taps(nearest_rows(length, size, scale, *rule)[:, None], np.ones_like(places))
        sharpness = min(scale, 1) if self.antialias else 1
        reach = math.ceil((2 if self.mode == "cubic" else 1) / sharpness)
        indices = np.floor(places).astype(int) + np.arange(1 - reach, 1 + reach)
        weights = self._kernel(np.abs(indices - places) * sharpness)
        if self.exclude_outside:
            weights = weights * ((indices >= 0) & (indices < length))
        return Taps(indices.clip(0, length - 1), weights / weights.sum(1, keepdims=True))

    def _places(self, length: int, size: int, scale: float) -> Array:
        """Where in the source each element of the result lies."""
        i = np.arange(size, dtype=np.float64)
        match self.coordinate_transformation_mode:
            case "asymmetric":
                return i / scale
            case "align_corners":
                return i * (length - 1) / max(size - 1, 1)
            case "pytorch_half_pixel" if size == 1:
                return i
            case "half_pixel" | "pytorch_half_pixel":
                return (i + 0.5) / scale - 0.5
            case "half_pixel_symmetric":
                return (i + 0.5 - size / 2) / scale + length / 2 - 0.5
            case "tf_half_pixel_for_nn":
                return (i + 0.5) / scale
        raise NotImplementedError("it crops as it resizes")

    def _kernel(self, d: Array) -> Array:
        if self.mode == "linear":
            return np.where(d < 1, 1 - d, 0)
        a = self.cubic_coeff_a
        near, far = ((a + 2) * d - a - 3) * d * d + 1, a * (((d - 5) * d + 8) * d - 4)
        return np.asarray(np.select([d <= 1, d < 2], [near, far]))


@lru_cache(maxsize=256)
def nearest_rows(length: int, size: int, scale: float, grid: str, rounding: str) -> Array:
    """ONNX Runtime's float32 arithmetic decides the ties, so it is asked."""
    by_size = grid == "align_corners" or np.float32(scale) == np.float32(size) / np.float32(length)
    given = {"sizes": np.array([size])} if by_size else {"scales": np.array([scale], np.float32)}
    model = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["" : 21]>
        rows (float[n] x, {"int64[1] sizes" if by_size else "float[1] scales"}) => (float[m] y) {{
            y = Resize<coordinate_transformation_mode = "{grid}", nearest_mode = "{rounding}">
                (x, "", {'"", sizes' if by_size else "scales"}) }}"""
    )
    with quiet():
        session = OrtSession(model.SerializeToString(), Settings()).ort
    # A kept aspect ratio can round the size up, where a scale alone would round it down.
    longer = (
        length
        if by_size or int(np.float32(scale * length)) >= size
        else length + math.ceil(1 / scale)
    )
    (rows,) = session.run(None, {"x": np.arange(longer, dtype=np.float32), **given})
    return np.asarray(rows[:size].clip(max=length - 1), int)
