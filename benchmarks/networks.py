"""The networks as PyTorch modules. `benchmarks.networks:NAME` is a factory for each."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.cases import NETWORKS, Network


class Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Any:
        return self.model(input_ids=input_ids, attention_mask=attention_mask).logits


class MeanEmbedding(nn.Module):
    """The mean of the last hidden states over the tokens that are not padding."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Any:
        states = self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        kept = attention_mask.unsqueeze(-1).float()
        return (states * kept).sum(dim=1) / kept.sum(dim=1)


def load(network: Network) -> nn.Module:
    # Each library is imported only where it is needed, as its import counts in a tool's time.
    if network.task == "image":
        import timm

        module: nn.Module = timm.create_model(network.origin, pretrained=True)
        return module.eval()

    import transformers

    auto, wrapper = {
        "embed": (transformers.AutoModel, MeanEmbedding),
        "classify": (transformers.AutoModelForSequenceClassification, Logits),
        "predict": (transformers.AutoModelForCausalLM, Logits),
    }[network.task]
    model = auto.from_pretrained(network.origin, dtype=torch.float32, attn_implementation="eager")
    model.config.use_cache = False
    return wrapper(model).eval()


def __getattr__(name: str) -> Callable[[], nn.Module]:
    if name not in NETWORKS:
        raise AttributeError(name)
    return partial(load, NETWORKS[name])
