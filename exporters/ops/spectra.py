"""Fourier transforms, as products with their bases. A complex number is a last axis of two."""

import math

import numpy as np
import torch
from ai_edge_litert import schema_py_generated as schema
from torch import Tensor

from edge8.exporters.boundary import Array
from edge8.exporters.ops.entry import Op, Trait
from edge8.exporters.tflite.builder import FLOAT32, Stored, literal, plain
from edge8.exporters.tflite.matrices import check_size, mix
from edge8.exporters.tflite.site import Site, fixed


def dft(
    x: Tensor,
    length: Tensor | None = None,
    axis: Tensor | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
) -> Tensor:
    along = (-2 if axis is None else int(axis)) % x.ndim
    size = None if length is None else int(length)
    if inverse and onesided:
        return torch.fft.irfft(_as_complex(x), size, along)[..., None]  # type: ignore[no-any-return]
    y = (torch.fft.ifft if inverse else torch.fft.fft)(_as_complex(x), size, along)
    return torch.view_as_real(y.narrow(along, 0, y.shape[along] // 2 + 1) if onesided else y)


def stft(
    x: Tensor,
    step: Tensor,
    window: Tensor | None = None,
    length: Tensor | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    if window is None:
        window = x.new_ones(x.shape[1] if length is None else int(length))
    frames = x.reshape(*x.shape[:2], -1).unfold(1, len(window), int(step)) * window
    return dft(frames.transpose(2, 3), onesided=onesided)


def _as_complex(x: Tensor) -> Tensor:
    return torch.complex(x[..., 0], x[..., 1] if x.shape[-1] == 2 else torch.zeros_like(x[..., 0]))


def _basis(length: int, parts: int) -> Array:
    """A column for each sample's real part, and for its imaginary part if it has two."""
    check_size(length, length)
    return np.kron(np.eye(length), [1, 1j][:parts])


def _interleaved(spectra: Array) -> Array:
    return np.stack([spectra.real, spectra.imag], 1).reshape(2 * len(spectra), -1)


def dft_matrix(
    length: int, parts: int, size: int | None, bins: int, inverse: int = 0, onesided: int = 0
) -> Array:
    """From `length` samples, padded or cut to `size`, to the first `bins` of their transform."""
    if inverse and onesided:
        return np.fft.irfft(_basis(length, parts), size, 0)
    return _interleaved(
        (np.fft.ifft if inverse else np.fft.fft)(_basis(length, parts), size, 0)[:bins]
    )


def stft_kernel(window: Array, parts: int, bins: int) -> Array:
    """By each bin's real and imaginary part, by tap, and by part of a sample."""
    spectra = np.fft.fft(window[:, None] * _basis(len(window), parts), axis=0)[:bins]
    return _interleaved(spectra).reshape(2 * bins, -1, parts)


def dft_tflite(
    at: Site,
    x: Stored,
    length: Stored | None = None,
    axis: Stored | None = None,
    inverse: int = 0,
    onesided: int = 0,
) -> Stored:
    along = (-2 if axis is None else fixed(axis, "axis").item()) % x.rank
    size = None if length is None else fixed(length, "length").item()
    matrix = dft_matrix(x.shape[along], x.shape[-1], size, at.shape[along], inverse, onesided)
    perm = [*(other for other in range(x.rank - 1) if other != along), along, x.rank - 1]
    x = x.permuted(perm)
    y = mix(at.out, at.out.reshape(x, (math.prod(x.shape[:-2]), matrix.shape[1])), matrix, 1)
    return at.out.reshape(y, [at.shape[a] for a in perm]).permuted(np.argsort(perm).tolist())


def stft_tflite(
    at: Site,
    x: Stored,
    step: Stored,
    window: Stored | None = None,
    length: Stored | None = None,
    onesided: int = 1,
) -> Stored:
    """A strided convolution with the windowed basis."""
    out, (batch, frames, bins, _) = at.out, at.shape
    if window is None and length is not None:
        window = literal(np.ones(fixed(length, "frame length").item()))
    if window is None:
        raise NotImplementedError("it has neither a window nor a frame length")
    parts = math.prod(x.shape[2:])
    kernel = literal(stft_kernel(fixed(window, "window"), parts, bins)[:, None], FLOAT32)
    x = out.arrange(out.reshape(x, (batch, 1, x.shape[1], parts)), plain(4))
    options = schema.Conv2DOptionsT(schema.Padding.VALID, fixed(step, "step").item(), 1)
    inputs = [x, kernel, literal(np.zeros(2 * bins, FLOAT32))]
    y = out.emit("CONV_2D", inputs, x, options, shape=(batch, 1, frames, 2 * bins))
    return out.reshape(y, at.shape)


OPS = {"DFT": Op(dft, dft_tflite, Trait.SPECTRUM), "STFT": Op(stft, stft_tflite, Trait.SPECTRUM)}
