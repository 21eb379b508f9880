"""Small torch programs that use what real vision, audio and transformer networks use."""

import torch
from torch import nn
from torch.nn import functional as F

IMAGE, SIGNAL, TOKENS = (1, 8, 8, 8), (1, 8, 24), (1, 8, 8)


class Program(nn.Module):
    """Computes `function(x, *layers)`."""

    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, *inputs):
        return self.function(*inputs, *self.layers)


def heads(x, count=2):
    return x.unflatten(-1, (count, -1)).transpose(1, 2)


def rotary(x):
    angles = torch.outer(torch.arange(x.shape[1]).float(), 0.5 ** torch.arange(4.0)).repeat(1, 2)
    a, b = x.chunk(2, -1)
    return x * angles.cos() + torch.cat((-b, a), -1) * angles.sin()


def assign(x):
    y = x.clone()
    y[..., 0:2] = y[..., 0:2] * 2
    y[:, 3] = x[:, 1]
    return y


def best_rows(x):
    index = x[..., 0].topk(3).indices
    return x.gather(1, index[..., None].expand(-1, -1, 8)) + (index // 3 + index % 3)[..., None]


def spectrum(x):
    bins = torch.stft(x[0], 8, 4, window=torch.hann_window(8), return_complex=True)
    return bins.abs() ** 2


def windows(x):
    parts = x.reshape(1, 2, 2, 2, 2, 4, 2, 4).permute(0, 4, 6, 2, 1, 5, 3, 7)
    return parts.reshape(1, 8, 64)


def attend(x, **settings):
    return F.scaled_dot_product_attention(heads(x), heads(x.flip(1)), heads(x), **settings)


def resized(mode, **settings):
    return lambda x: F.interpolate(x, mode=mode, **settings)


ON_IMAGES = {
    "nearest": resized("nearest", scale_factor=2),
    "nearest to a size": resized("nearest", size=(11, 5)),
    "nearest exact": resized("nearest-exact", size=(12, 5)),
    "bilinear": resized("bilinear", scale_factor=2),
    "bilinear corners": resized("bilinear", size=(13, 5), align_corners=True),
    "bilinear fraction": resized("bilinear", scale_factor=1.4),
    "fractional corners": resized("bilinear", scale_factor=1.4, align_corners=True),
    "bicubic": resized("bicubic", size=(12, 6)),
    "area": resized("area", size=(4, 2)),
    "adaptive average": lambda x: F.adaptive_avg_pool2d(x, (3, 5)),
    "adaptive max": lambda x: F.adaptive_max_pool2d(x, 2),
    "global max": lambda x: F.adaptive_max_pool2d(x, 1),
    "dilated max pool": lambda x: F.max_pool2d(x, 2, 1, 1, dilation=2),
    "ceiling pools": lambda x: F.avg_pool2d(F.max_pool2d(x, 3, 2, ceil_mode=True), 3, 2, 1, True),
    "power pool": lambda x: F.lp_pool2d(x, 2, 2),
    "pixel shuffle": lambda x: F.pixel_shuffle(x, 2),
    "pixel unshuffle": lambda x: F.pixel_unshuffle(x, 2),
    "channel shuffle": lambda x: F.channel_shuffle(x, 2),
    "focus": lambda x: torch.cat([x[..., ::2, ::2], x[..., 1::2, ::2]], 1),
    "reflect": lambda x: F.pad(x, (1, 2, 3, 0), "reflect"),
    "replicate": lambda x: F.pad(x, (1, 2, 3, 0), "replicate"),
    "circular": lambda x: F.pad(x, (1, 2, 3, 0), "circular"),
    "group norm": lambda x: F.group_norm(x, 2),
    "instance norm": F.instance_norm,
    "response norm": lambda x: F.local_response_norm(x, 3, alpha=1.0),
    "unit length": F.normalize,
    "unfold": lambda x: F.unfold(x, 3, padding=1, stride=2),
    "fold": lambda x: F.fold(F.unfold(x, (3, 2), 2, 1, 2), (8, 8), (3, 2), 2, 1, 2),
    "roll": lambda x: x.roll((2, -3), (2, 3)),
    "windows": windows,
    "assignment": assign,
    "warp": lambda x: F.grid_sample(x, x[:, :2].permute(0, 2, 3, 1) / 2, align_corners=False),
    "channel softmax": lambda x: x.softmax(1) + x.log_softmax(2),
    "statistics": lambda x: x.std((2, 3)) + x.var(1).mean(1) + x.logsumexp((1, 2)),
    "repeats": lambda x: x.repeat_interleave(2, 1).repeat(1, 1, 2, 1),
}
ON_TOKENS = {
    "attention": attend,
    "causal attention": lambda x: attend(x, is_causal=True),
    "boolean mask": lambda x: attend(x, attn_mask=(x[:, None, :1, :] > -9).tril(2)),
    "additive mask": lambda x: attend(x, attn_mask=torch.full((8, 8), -torch.inf).triu(1)),
    "grouped heads": lambda x: F.scaled_dot_product_attention(
        heads(x, 4), heads(x[..., :4]), heads(x[..., 4:]), enable_gqa=True
    ),
    "rotary": rotary,
    "rms norm": lambda x: F.rms_norm(x, (8,)),
    "einsum": lambda x: torch.einsum("bhid,bhjd->bhij", heads(x), heads(x)),
    "einsum of three": lambda x: torch.einsum("...ij,...jk,...kl->...l", x, x, x),
    "running sum": lambda x: x.cumsum(1),
    "best rows": best_rows,
    "sort": lambda x: x.sort(1).values,
    "row of a maximum": lambda x: x[torch.arange(1), x[..., 0].argmax(1) - 8],
    "remainders": lambda x: x % 40 + torch.fmod(x, 50),
    "not a number": lambda x: torch.nan_to_num(x) + x.isinf(),
    "unbind": lambda x: torch.stack(x.unbind(1)[::-1], 2),
    "masks": lambda x: x.masked_fill((x > 9) ^ (x < -9).any(1, keepdim=True), 0),
    "curves": lambda x: x.atan() + x.sinh() + F.logsigmoid(x) + x.abs().log1p() + x.expm1(),
    "snake": lambda x: x + x.sin() ** 2,
    "glu": F.glu,
    "cosines": lambda x: F.cosine_similarity(x, x.flip(1), -1),
}
ON_SIGNALS = {
    "linear resize": resized("linear", scale_factor=3),
    "nearest signal": resized("nearest", scale_factor=2),
    "signal pools": lambda x: F.adaptive_avg_pool1d(F.max_pool1d(x, 3, 2, 1), 4),
    "spectrum": spectrum,
    "fourier": lambda x: torch.view_as_real(torch.fft.rfft(x)),
    "frames": lambda x: x.unfold(2, 4, 2),
}


FAMILIES = {
    "images": (ON_IMAGES, lambda: nn.Conv2d(8, 8, 3, padding=1), IMAGE),
    "signals": (ON_SIGNALS, lambda: nn.Conv1d(8, 8, 3, padding=1), SIGNAL),
    "tokens": (ON_TOKENS, lambda: nn.Linear(8, 8), TOKENS),
}


class Family(nn.Module):
    """An output for each program. A layer feeds them, so that they meet its layout."""

    def __init__(self, name):
        super().__init__()
        torch.manual_seed(0)
        self.programs, layer, self.shape = FAMILIES[name]
        self.first = layer()

    def forward(self, x):
        y = self.first(x)
        return {name: program(y) for name, program in self.programs.items()}
