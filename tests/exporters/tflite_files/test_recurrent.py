"""LSTM, GRU and RNN on both targets."""

import numpy as np
import pytest
import torch
from graph_checks import check_float, check_int8, normal, parsed, quantized, sqnr, traced
from layer_zoo import Program
from torch import nn

from edge8.exporters.runtimes.open import open_file

KINDS = [nn.LSTM, nn.GRU, nn.RNN]


def from_a_state(x, layer):
    """The sequence and the last states, starting from states that the input gives."""
    count = layer.num_layers * (1 + layer.bidirectional)
    start = x[:, :count, :5].transpose(0, 1).contiguous()
    y, last = layer(x, (start, -start) if isinstance(layer, nn.LSTM) else start)
    return y, *(last if isinstance(last, tuple) else [last])


@pytest.mark.parametrize("both_ways", [False, True])
@pytest.mark.parametrize("kind", KINDS)
def test_float_files_match(kind, both_ways, tmp_path):
    layer, x = kind(8, 5, 2, batch_first=True, bidirectional=both_ways), normal(3, 4, 8)
    check_float(
        traced(Program(from_a_state, layer), tmp_path / "m.onnx", x), {"input": x}, tmp_path
    )


@pytest.mark.parametrize("kind", KINDS)
def test_int8_files_are_close_and_hold_their_weights_once(kind):
    def forward(x, layer, head):
        return head(layer(x)[0].mean(1))

    torch.manual_seed(0)
    layer = kind(128, 192, batch_first=True, bidirectional=kind is nn.GRU)
    model = Program(forward, layer, nn.Linear(192 * (1 + layer.bidirectional), 4)).eval()
    result = check_int8(model, model, normal(8, 6, 128), 28)
    size = 4 * sum(weight.numel() for weight in model.parameters())
    for path in result.files.values():
        assert path.stat().st_size < 0.4 * size, path.name
    products = [
        p for p in open_file(result.files["litert"]).placement() if p.op == "FULLY_CONNECTED"
    ]
    assert sum(p.kernel in ("dynamic", "integer") for p in products) >= 6


def test_a_start_of_zeros_for_a_dynamic_batch_leaves_the_weights_in_int8(tmp_path):
    model = Program(lambda x, layer: layer(x)[0], nn.LSTM(64, 64, batch_first=True))
    x = normal(8, 3, 64)
    source = traced(model, tmp_path / "m.onnx", x[:1], dynamic_axes={"input": [0, 1]})
    result = check_int8(source, model, x, 28)
    for path in result.files.values():
        assert path.stat().st_size < 0.45 * source.stat().st_size


def test_only_the_last_state_is_used_and_the_length_stays_free(tmp_path):
    text = """(float[N,T,4] x) => (float[1,N,6] y) {
        steps = Transpose<perm = [1, 0, 2]>(x) "", y = LSTM<hidden_size = 6>(steps, w, r) }"""
    source = parsed(text, tmp_path / "m.onnx", w=normal(1, 24, 4) / 2, r=normal(1, 24, 6) / 2)
    result = quantized(source, [normal(3 + i % 3, 4, seed=i) for i in range(8)])
    for target, x in {"onnxruntime": normal(2, 9, 4), "litert": normal(1, 5, 4)}.items():
        pair = [np.ravel(open_file(path).run({"x": x})) for path in (source, result.files[target])]
        assert sqnr(*pair) > 28
