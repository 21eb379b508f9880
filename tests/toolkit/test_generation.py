"""Tiny language models of each family, on the real runners."""

import numpy as np
import pytest
import torch
from language_cases import FAMILIES, TEXT, saved
from scipy.special import log_softmax

import edge8
from edge8.exporters.runtimes.generators import open_bundle

pytestmark = pytest.mark.networks


def divergence(model, path, tokens):
    with torch.no_grad():
        p = log_softmax(model(torch.tensor(tokens[None])).logits[0, 16:].numpy(), -1)
    q = log_softmax([*open_bundle(path).logits(tokens, 16)], -1)
    return (np.exp(p) * (p - q)).sum(-1)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_right_to_the_end_of_its_context(family, tmp_path):
    model, tokenizer = saved(family, tmp_path / "net")
    result = edge8.quantize(tmp_path / "net", TEXT, context=96, out=tmp_path / "out")
    assert result.report.ok and edge8.Report.load(tmp_path / "out") == result.report
    tokens = np.array(tokenizer(" ".join(TEXT[:20])).input_ids[:96], np.int32)
    for name in ("net.onnxruntime", "net.litert.litertlm"):
        assert divergence(model, tmp_path / "out" / name, tokens).max() < 0.02
    assert bool(result.report.files[0].notes) == (family != "Gemma2")  # whose norms forbid rotation
    if family == "Llama":
        replies = result.report.files[1].generation.continuations
        assert any(said.file[:4] == said.reference[:4] != "" for said in replies)
        for path in result.files.values():
            assert "".join(edge8.generate(path, "why", max_tokens=4))
            with pytest.raises(edge8.Edge8Error, match="the context holds 96"):
                [*edge8.generate(path, "why " * 100)]
        assert "tokens/s" in str(edge8.profile([*result.files.values()]))


def test_a_limit_on_the_size_gives_some_layers_four_bits(tmp_path):
    model, tokenizer = saved("Llama", tmp_path / "net")
    tokens = np.array(tokenizer(" ".join(TEXT[:20])).input_ids[:64], np.int32)
    narrow = edge8.quantize(tmp_path / "net", TEXT, context=64, weight_bits=4)
    assert all(divergence(model, path, tokens).mean() < 0.15 for path in narrow.files.values())
    limit = narrow.report.files[0].size + 20_000
    mixed = edge8.quantize(
        tmp_path / "net", TEXT, "onnxruntime", context=64, budget=edge8.Budget(max_flash=limit)
    )
    (file,), before = mixed.report.files, narrow.report.files[0]
    assert file.verdict == "budget met" and 0 < len(file.not_int8) < len(before.not_int8)
    assert file.generation.kl.value < before.generation.kl.value
    assert divergence(model, mixed.files["onnxruntime"], tokens).mean() < 0.15


@pytest.mark.parametrize("family", ["Llama", "Gemma2", "GPT2", "Qwen2"])
def test_a_vocabulary_in_two_parts_gives_the_same_logits(family, tmp_path):
    model, tokenizer = saved(family, tmp_path / "net")
    tokens = np.random.default_rng(0).integers(len(tokenizer), size=64, dtype=np.int32)
    size = sum(weight.numel() for weight in model.parameters())
    result = edge8.quantize(
        tmp_path / "net",
        TEXT,
        context=64,
        budget=edge8.Budget(max_flash=size + 2**20 - 1),
        effort="fast",
    )
    assert b"#logits" in (result.files["onnxruntime"] / "model.onnx").read_bytes()
    assert all(divergence(model, path, tokens).max() < 0.05 for path in result.files.values())
