"""Tiny language models of each family, and text for them."""

import numpy as np
import pytest
import torch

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
