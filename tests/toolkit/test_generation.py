"""Tiny language models of each family, on the real runners."""

import numpy as np
import pytest
import torch
from scipy.special import log_softmax

import edge8
from edge8.exporters.runtimes.generators import open_bundle

pytestmark = pytest.mark.networks
WORDS = ["the", "sky", "is", "blue", "why", "a", "cat", "sat", "on", "red", "mat", "and", "sang"]
TEXT = [" ".join(line) for line in np.random.default_rng(0).choice(WORDS, (200, 12))]
TEMPLATE = (
    "{% for m in messages %}{{ bos_token + m['role'] + ': ' + m['content'] + eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}{{ bos_token }}assistant:{% endif %}"
)
SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
FAMILIES = {
    "Llama": SIZES | {"tie_word_embeddings": True},
    "Qwen2": SIZES,
    "Qwen3": SIZES,
    "Gemma2": SIZES | {"sliding_window": 24, "attn_logit_softcapping": 5.0},
    "GPT2": {"n_embd": 64, "n_layer": 2, "n_head": 4},
}


def saved(family, folder):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("litert_lm"), pytest.importorskip("onnxruntime_genai")
    empty = transformers.GPT2Tokenizer(
        vocab={"<s>": 0, "</s>": 1}, merges=[], bos_token="<s>", eos_token="</s>", unk_token="</s>"
    )
    tokenizer = empty.train_new_from_iterator(TEXT, 300)
    tokenizer.chat_template = TEMPLATE
    ids = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    config = getattr(transformers, f"{family}Config")(
        vocab_size=len(tokenizer), initializer_range=0.12, **FAMILIES[family], **ids
    )
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager"
    ).eval()
    for name, gain in model.named_parameters():
        gain.data += 0.2 * torch.randn_like(gain) * (gain.ndim == 1 and "attn" not in name)
    model.save_pretrained(folder), tokenizer.save_pretrained(folder)
    return model, tokenizer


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
