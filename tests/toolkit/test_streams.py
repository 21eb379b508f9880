"""State, settings, lengths and sound, checked on the stock runtimes against the source."""

import runpy
import subprocess
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from ai_edge_litert.interpreter import Interpreter
from graph_checks import check_float, check_int8, normal, parsed, quantized, sqnr
from layer_zoo import Program
from torch import nn

import edge8
from edge8.calibration.data.read import read_samples
from edge8.exporters.boundary import TensorSpec
from edge8.exporters.runtimes.open import open_file
from edge8.reports.tasks.sound import aligned

EXAMPLES = Path(__file__).parents[2] / "examples"


def fed_back(path, frames, state):
    """As firmware does: the state's bytes are copied back as they are."""
    runner, results = open_file(path), []
    first, held = runner.input_slots
    state = held.encode(state)
    for frame in frames:
        y, state = runner.session.bind([first.encode(frame[None]), state])()
        results.append(runner.output_slots[0].decode(y))
    return np.concatenate(results)


def recurrence(path, keep=0.9):
    text = """(float[b,8] x, float[2,b,4] h_in, int64 mode) => (float[2,b,4] h_out, float[b,4] y)
        <int64 one = {1}, int64[1] first = {0}> { plain = Equal(mode, one)
        d = If(plain) <then_branch = t() => (float[b,4] p) { p = MatMul(x, w) },
                       else_branch = e() => (float[b,4] q) { q = MatMul(x, v) }>
        k = Mul(h_in, keep) h_out = Add(k, d)
        s = ReduceSum<keepdims=0>(h_out, first) y = Sin(s) }"""
    weights = {
        "w": normal(8, 4) / 20,
        "v": normal(8, 4, seed=1),
        "keep": np.float32([keep, -0.5]).reshape(2, 1, 1),
    }
    return parsed(text, path, **weights)


def test_a_state_is_inferred_comes_last_and_can_be_copied_back(tmp_path):
    source, fresh = recurrence(tmp_path / "net.onnx"), normal(60, 8, seed=99)
    (tmp_path / "streams").mkdir()
    for index in range(10):
        np.save(tmp_path / "streams" / f"{index}.npy", normal(30, 8, seed=index))
    options, targets = (
        edge8.DataOptions(settings={"mode": 1}),
        ["onnxruntime", "litert", "tflite-micro"],
    )
    result = edge8.quantize(source, tmp_path / "streams", targets, options=options)
    reference, state, expected = open_file(source), np.zeros((2, 1, 4), "f4"), []
    for frame in fresh:
        state, y = reference.run({"x": frame[None], "h_in": state, "mode": np.array(1)})
        expected.append(y)
    assert result.report.ok and result.report.samples == 60
    assert result.report.files[0].fidelity.over_time[-1].last == 29
    for path in result.files.values():
        assert open_file(path).metadata.state == (("h_in", "h_out"),)
        assert sqnr(np.concatenate(expected), fed_back(path, fresh, 0 * state)) > 24


def test_error_that_grows_with_time_makes_a_file_poor(tmp_path):
    text = """(float[1,4] x, float[1,4] h) => (float[1,4] y, float[1,4] hN)
        { hN = Add(h, leak) y = Add(x, hN) }"""
    files = [parsed(text, tmp_path / f"{n}.onnx", leak=np.float32(n / 500)) for n in (0, 1)]
    options = edge8.DataOptions(state={"h": "hN"})
    (file,) = edge8.compare(*files, normal(200, 4), options=options).files
    assert file.verdict == "poor" and "error grows with time" in file.shortfalls[0].message


class Causal(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.past = nn.Conv2d(4, 4, (1, 3)), nn.Buffer(torch.ones(1, 4, 2, 2))
        self.calls = nn.Buffer(torch.zeros(1))

    def forward(self, x):
        self.calls += 1
        both = torch.cat([self.past, x], 3)
        self.past.copy_(both[..., 1:])
        return self.layer(both)


def test_a_buffer_becomes_a_state_that_starts_at_its_value(tmp_path):
    model, fresh = Causal().eval(), normal(20, 4, 2, 1, seed=1)
    result = edge8.quantize(model, normal(150, 4, 2, 1), ["litert", "ethos-u55"])
    edge8.export(model, tmp_path / "float.tflite", fresh)
    assert result.report.ok and (model.past == 1).all()
    expected = torch.cat([model(torch.from_numpy(x[None])) for x in fresh]).detach()
    for path in (*result.files.values(), tmp_path / "float.tflite"):
        start = np.float32(open_file(path).metadata.initial_state["past"])
        assert sqnr(expected, fed_back(path, fresh, start)) > 30


def test_a_past_that_the_first_frame_ignores_is_a_state_too(tmp_path):
    class Delayed(nn.Module):
        def __init__(self):
            super().__init__()
            self.last = nn.Buffer(torch.zeros(1, 4))

        def forward(self, x, step):
            y, self.last = x + step * self.last, x
            return y

    edge8.export(Delayed(), tmp_path / "net.onnx", {"x": normal(5, 4), "step": np.arange(5)})
    assert open_file(tmp_path / "net.onnx").metadata.state == (("last", "last_out"),)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrences_run_in_integers(kind):
    model = Program(lambda x, layer: layer(x)[0], kind(4, 8, batch_first=True, bidirectional=True))
    check_int8(model.eval(), model, normal(40, 3, 4), 22, targets="tflite-micro")


def test_inputs_without_a_batch_axis(tmp_path):
    text = """(float[b,8] x, float rate, float[3] scales, float[b,t,8] past) => (float[b,8] y)
        <int64[1] second = {1}> { p = ReduceSum<keepdims=0>(past, second) k = ReduceSum(scales)
        a = Sum(x, p, k, rate) y = MatMul(a, w) }"""
    source = parsed(text, tmp_path / "net.onnx", w=normal(8, 8))
    data = [
        {
            "x": normal(1, 8, seed=i),
            "rate": np.float32(i % 3),
            "scales": normal(3),
            "past": normal(1, i % 4, 8),
        }
        for i in range(60)
    ]
    result = edge8.quantize(source, data, "onnxruntime")
    assert (
        sqnr(*(open_file(path).run(data[0])[0] for path in (source, result.files["onnxruntime"])))
        > 25
    )
    with pytest.raises(edge8.Edge8Error, match=r"--set scales is \[1, 2\]"):
        edge8.quantize(source, data, options=edge8.DataOptions(settings={"scales": (1, 2)}))


def test_both_branches_are_quantised(tmp_path):
    text = """(float[1,64] x, bool[1] first) => (float[1,256] y) { y = If(first) <
        then_branch = one() => (float[1,256] p) { p = MatMul(x, a) },
        else_branch = two() => (float[1,256] q) { q = MatMul(x, b) } > }"""
    source = parsed(text, tmp_path / "net.onnx", a=normal(64, 256), b=normal(64, 256, seed=1))
    data = {"x": normal(40, 64), "first": np.arange(40) % 2 == 0}
    result = quantized(source, data)
    for path in result.files.values():
        assert path.stat().st_size < 0.4 * source.stat().st_size
        assert sqnr(*(open_file(file).run(data)[0] for file in (source, path))) > 30


def test_a_short_sentence_has_a_signature_of_its_own_over_the_same_weights(tmp_path):
    class Mean(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.head = nn.Embedding(3000, 32), nn.Linear(32, 3000, bias=False)
            self.head.weight = self.table.weight

        def forward(self, ids, mask):
            return self.head((self.table(ids) * mask[..., None]).sum(1) / mask.sum(1, True))

    model, random = Mean().eval(), np.random.default_rng(0)
    data = [
        {"ids": random.integers(3000, size=(1, n)), "mask": np.ones((1, n), int)}
        for n in random.integers(3, 32, 60)
    ]
    result = edge8.quantize(
        model,
        data,
        "litert",
        options=edge8.DataOptions(lengths=(8, 32)),
        out=tmp_path,
        save_plans=True,
    )
    path = edge8.write(tmp_path / "mean.litert.plan.json", tmp_path / "again")
    assert result.report.ok and path.read_bytes() == result.files["litert"].read_bytes()
    assert path.stat().st_size < 1.7 * model.table.weight.numel()
    assert Interpreter(str(path)).get_input_details()[0]["shape"][1] == 32
    short = {name: x[:, :3] for name, x in data[0].items()}
    padded = {name: np.pad(x, [(0, 0), (0, 5)]) for name, x in short.items()}
    found = Interpreter(str(path)).get_signature_runner("length_8")(**padded)["output"]
    assert sqnr(model(*map(torch.from_numpy, short.values())).detach(), found) > 30


def test_sound_is_mixed_resampled_and_framed(tmp_path):
    def tone(rate):
        return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate // 2) / rate)

    soundfile.write(tmp_path / "a.wav", np.stack([tone(44100), 0 * tone(44100)], 1), 44100)
    soundfile.write(tmp_path / "b.flac", tone(8000) / 2, 8000)
    spec = [TensorSpec("x", ("batch", 1, "n"), np.dtype("f4"))]
    with pytest.raises(edge8.Edge8Error, match="--sample-rate"):
        read_samples(tmp_path, spec)
    samples = read_samples(
        tmp_path, spec, edge8.DataOptions(sample_rate=16000, frame=4000, hop=2000)
    )
    assert [*map(samples.origin, samples.rows)] == [0, 0, 0, 1, 1, 1]
    for index in (1, 4):
        np.testing.assert_allclose(samples[index]["x"][0], tone(16000)[2000:6000] / 2, atol=1e-3)


def test_sound_that_a_model_makes_is_judged_by_its_spectrum_and_can_be_played(tmp_path):
    def enhance(x, mask):
        window = torch.hann_window(128)
        spectrum = torch.stft(x, 128, 64, window=window, return_complex=True)
        return torch.istft(
            spectrum * mask(spectrum.abs()).sigmoid(), 128, 64, window=window, length=1024
        )

    model, x = Program(enhance, nn.Conv1d(65, 65, 1)).eval(), normal(40, 1024) / 9
    check_float(model, {"x": x[:1]}, tmp_path)
    report = edge8.quantize(model, x, "onnxruntime", task="sound").report
    assert report.ok and 0 < report.files[0].fidelity.task.others[0].value.value < 1
    assert '<audio controls src="data:audio/flac' in report.to_html()
    frames = normal(200, 8)
    np.testing.assert_array_equal(*aligned(frames, frames[[*range(90), *range(89, 200)]]))


def test_the_keyword_example_hears_loud_and_quiet_words(tmp_path):
    random, times = np.random.default_rng(0), np.arange(3200) / 16000
    for word, pitch in enumerate((500, 1500, 2500)):
        (tmp_path / "clips" / f"word{word}").mkdir(parents=True)
        for take in range(12):
            sound = np.sin(2 * np.pi * pitch * random.uniform(0.9, 1.1) * times) + random.normal(
                0, 0.1, 3200
            )
            soundfile.write(
                tmp_path / "clips" / f"word{word}" / f"{take}.wav",
                sound * 0.5 ** (1 + take % 6),
                16000,
            )
    script = runpy.run_path(str(EXAMPLES / "keyword_stream.py"))
    model, result = script["main"](tmp_path / "clips", tmp_path)
    assert result.report.ok
    for loudness in (0.5, 0.015):
        frames = np.float32(sound * loudness).reshape(10, 320)
        found = fed_back(result.files["tflite-micro"], frames, np.zeros((1, 1, 32), "f4"))
        assert sqnr(model.listen(torch.from_numpy(frames[None]))[0][0].detach(), found) > 18

    # A stand-in interpreter, which counts its runs in the state, shows that the loop feeds it back.
    (tmp_path / "main.cc").write_text("""#include "keyword_loop.h"
        struct Tensor { union { int16_t i16[320]; char raw[640]; } data; size_t bytes; };
        struct Counter { Tensor in[2] = {{{}, 640}}, out[2] = {{{}, 6}};
          Tensor* input(int i) { return in + i; } Tensor* output(int i) { return out + i; }
          int Invoke() { int n = in[1].data.i16[31];
            out[0].data.i16[n] = out[1].data.i16[31] = n + 1; return 0; } };
        int main() { Counter c; KeywordLoop<Counter> loop(c); int16_t s[320] = {};
          loop.Hear(s); loop.Hear(s); return loop.Hear(s); }""")
    subprocess.run(
        ["g++", "-I", EXAMPLES, "-I", tmp_path, "-o", tmp_path / "loop", tmp_path / "main.cc"],
        check=True,
    )
    assert subprocess.run([tmp_path / "loop"]).returncode == 2


@pytest.mark.parametrize("target", ["onnxruntime", "litert", "ethos-u55"])
def test_four_bit_weights(target):
    model, x = (
        nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 64)).eval(),
        normal(200, 256),
    )
    wide, narrow = (edge8.quantize(model, x, target, weight_bits=bits) for bits in (8, 4))
    before, after = (result.report.files[0] for result in (wide, narrow))
    assert (after.flash or after.size) < 0.7 * (before.flash or before.size)
    fresh = normal(50, 256, seed=1)
    assert (
        sqnr(
            model(torch.from_numpy(fresh)).detach(),
            open_file(narrow.files[target]).run({"input": fresh})[0],
        )
        > 14
    )
