"""A causal language model's folder, captured with its attention as one op."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor, nn

from edge8.exporters.boundary import Array
from edge8.exporters.errors import Edge8Error, blamed_on
from edge8.exporters.graph.decoders import LOGITS, POSITIONS, TOKENS, attentions, feed_of
from edge8.exporters.graph.nodes import DOMAIN
from edge8.exporters.ops.attention import attend
from edge8.exporters.sources.folder import read_config
from edge8.exporters.sources.pretrained import library, load_transformer
from edge8.exporters.sources.source import silenced
from edge8.exporters.sources.standard import standardize
from edge8.exporters.sources.torch_graph import REMEDY, UNEXPORTABLE, export_graph, name_boundary


class _Decoder(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor, positions: Tensor) -> Any:
        self.positions = positions
        return self.model(input_ids=tokens, position_ids=positions[None], use_cache=False).logits

    def attention(self, _: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, **rest: Any) -> Any:
        """As transformers calls it, with the heads before the tokens."""
        heads, depth = q.shape[1], q.shape[3]
        settings: dict[str, Any] = {
            "depth": depth,
            "scale": float(rest.get("scaling") or depth**-0.5),
            "window": int(rest.get("sliding_window") or 0),
            "cap": float(rest.get("softcap") or 0),
        }
        q, k, v = (x.transpose(1, 2).reshape(1, -1, x.shape[1] * depth) for x in (q, k, v))
        y = torch.onnx.ops.symbolic(
            f"{DOMAIN}::CausalAttention", (q, k, v, self.positions), settings,
            dtype=q.dtype, shape=q.shape, version=1,
        )  # fmt: skip
        return y.reshape(1, -1, heads, depth), None


@dataclass(frozen=True)
class Vocabulary:
    """`template` makes a prompt of a chat's messages, and the `stops` end a reply."""

    tokenizer: Any
    template: str | None
    start: int | None
    stops: tuple[int, ...]

    def encode(self, text: str) -> Array:
        with silenced():
            return np.array(self.tokenizer(text, add_special_tokens=False).input_ids, np.int32)

    def prompt(self, text: str) -> Array:
        if self.template is None:
            return np.append(
                np.array([self.start] * (self.start is not None), np.int32), self.encode(text)
            )
        chat = [{"role": "user", "content": text}]
        return self.encode(
            self.tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
        )


@dataclass
class LanguageModel:
    """`start` in its vocabulary is the token that the tokenizer puts first, if it puts any."""

    folder: Path
    module: Any
    vocabulary: Vocabulary

    @classmethod
    def open(cls, folder: Path) -> Self:
        with (
            blamed_on(folder, "its model cannot be built", "Check that it was copied whole."),
            silenced(),
        ):
            if not (folder / "tokenizer.json").is_file():
                raise Edge8Error("it has no tokenizer.json. Save the tokenizer beside the model.")
            module = load_transformer(folder, read_config(folder / "config.json"))
            load = library("transformers").AutoTokenizer.from_pretrained
            tokenizer = load(folder, local_files_only=True, trust_remote_code=False)
        ends = [module.generation_config.eos_token_id, tokenizer.eos_token_id]
        stops = tuple(
            dict.fromkeys(int(n) for end in ends if end is not None for n in np.ravel(end))
        )
        if not stops:
            raise Edge8Error(f"{folder} names no token that ends a text. Set eos_token_id.")
        start = (
            tokenizer.bos_token_id
            if tokenizer("a").input_ids[0] == tokenizer.bos_token_id
            else None
        )
        template = tokenizer.get_chat_template() if tokenizer.chat_template else None
        return cls(folder, module, Vocabulary(tokenizer, template, start, stops))

    @property
    def longest(self) -> int | None:
        return getattr(self.module.config, "max_position_embeddings", None)

    @torch.no_grad()
    def logits(self, tokens: Array) -> Array:
        return np.asarray(self.module(torch.tensor(tokens[None])).logits[0])

    @torch.no_grad()
    def continuation(self, prompt: Array, count: int) -> str:
        tokens, stops = torch.tensor(prompt[None]), [*self.vocabulary.stops]
        greedy = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0, "use_cache": True}
        with silenced():
            made = self.module.generate(
                tokens,
                attention_mask=torch.ones_like(tokens),
                max_new_tokens=count,
                eos_token_id=stops,
                **greedy,
            )
        return str(
            self.vocabulary.tokenizer.decode(
                [t for t in made[0, len(prompt) :].tolist() if t not in stops]
            )
        )

    def capture(self) -> ir.Model:
        """The graph, for any number of tokens. The module is let go, for the memory's sake."""
        decoder, self.module = _Decoder(self.module).eval(), None
        with blamed_on(self.folder, UNEXPORTABLE, REMEDY), silenced():
            library("transformers").AttentionInterface.register(DOMAIN, decoder.attention)
            decoder.model.set_attn_implementation(DOMAIN)
            length = torch.export.Dim.AUTO
            example = tuple(map(torch.tensor, feed_of(np.zeros(5)).values()))
            try:
                model = export_graph(decoder, example, ({1: length}, {0: length}), copy=False)
            finally:
                library("transformers").AttentionInterface.register(DOMAIN, attend)
            for weight in decoder.parameters():  # torch's caches would keep them
                weight.data = torch.empty(0)
            name_boundary(model, [TOKENS, POSITIONS], [LOGITS])
            standardize(model)
            if not attentions(model.graph):
                raise Edge8Error(
                    "it has no attention that transformers lets edge8 replace. Give a module."
                )
        return model
