"""Builds a folder's model with the installed transformers or timm. Nothing is downloaded."""

from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from edge8.exporters.boundary import TensorSpec
from edge8.exporters.errors import Edge8Error, blamed_on
from edge8.exporters.sources.module import open_module
from edge8.exporters.sources.source import Source, silenced

FLOAT, WHOLE = np.dtype("float32"), np.dtype("int64")


class Pretrained(nn.Module):
    """A transformers model that gives its head's results, or else its features."""

    def __init__(self, model: Any, pooling: str | None, unit_length: bool) -> None:
        super().__init__()
        self.model, self.pooling, self.unit_length = model, pooling, unit_length

    def forward(self, **inputs: Tensor) -> dict[str, Tensor]:
        results = self.model(**inputs)
        if heads := {k: y for k, y in results.items() if k.endswith("logits") or "pred" in k}:
            return heads
        if not self.pooling:
            return {"last_hidden_state": results["last_hidden_state"]}
        tokens, mask = results["last_hidden_state"], inputs["attention_mask"][..., None].float()
        y = tokens[:, 0] if self.pooling == "cls" else (tokens * mask).sum(1) / mask.sum(1)
        return {"embedding": nn.functional.normalize(y) if self.unit_length else y}


def library(name: str) -> Any:
    if not find_spec(name):
        raise Edge8Error(f'it needs {name}, which is not installed. Run: pip install "edge8[hub]"')
    return import_module(name)


def open_pretrained(folder: Path, config: dict[str, Any], modules: Any, pooling: Any) -> Source:
    """`modules` and `pooling` are the further configurations of sentence-transformers."""
    with (
        blamed_on(folder, "its model cannot be built", "Check that it was copied whole."),
        silenced(),
    ):
        if "architecture" in config:
            return open_module(_timm_model(folder, config), folder.name)
        model = load_transformer(folder, config)
        kinds = {module["type"].rpartition(".")[2] for module in modules or ()}
        modes = [
            key.split("_")[2]
            for key, on in pooling.items()
            if key.startswith("pooling_mode_") and on
        ]
        modes = modes or [*filter(None, [pooling.get("pooling_mode")])]
        if kinds - {"Transformer", "Pooling", "Normalize"} or modes not in ([], ["cls"], ["mean"]):
            raise Edge8Error(
                "edge8 pools by the mean or the first token alone. Give it as a module."
            )
        if model.config.is_encoder_decoder and model.can_generate():
            model = model.get_encoder()
        module = Pretrained(model, next(iter(modes), None), "Normalize" in kinds)
        return replace(open_module(module, folder.name), expects=_inputs(model))


def load_transformer(folder: Path, config: dict[str, Any]) -> Any:
    transformers = library("transformers")
    name = next(iter(config.get("architectures") or ()), "AutoModel")
    kind = getattr(transformers, name, None)
    if not (isinstance(kind, type) and hasattr(kind, "from_pretrained")):
        raise Edge8Error(
            f"transformers has no {name}, and edge8 runs no code from a model's folder. Upgrade "
            "transformers, or build the model yourself and give the module."
        )
    transformers.logging.disable_progress_bar()
    model, loading = kind.from_pretrained(
        folder, local_files_only=True, trust_remote_code=False, use_safetensors=True,
        dtype=torch.float32, output_loading_info=True,
    )  # fmt: skip
    if missing := sorted(
        k for k in loading["missing_keys"] if "pooler" not in k and "masked_spec" not in k
    ):
        raise Edge8Error(f"its weights lack {missing[0]}. Save the whole model again.")
    model.config.use_cache = False
    return model.eval()


def _timm_model(folder: Path, config: dict[str, Any]) -> nn.Module:
    timm, name = library("timm"), config["architecture"]
    if not timm.is_model(name) or ":" in name:
        raise Edge8Error(f"timm has no {name}. Upgrade it.")
    sizes = {
        k: v
        for k, v in config.get("model_args", {}).items()
        if "pretrained" not in k and "checkpoint" not in k
    }
    sizes |= {key: config[key] for key in ("num_classes", "global_pool") if key in config}
    model: nn.Module = timm.create_model(name, pretrained=False, **sizes)
    model.load_state_dict(load_file(folder / "model.safetensors"))
    return model.eval()


def _inputs(model: Any) -> tuple[TensorSpec, ...]:
    config, name = model.config, model.main_input_name
    if name == "input_ids":
        names = [
            name,
            "attention_mask",
            *["token_type_ids"] * (getattr(config, "type_vocab_size", 0) > 1),
        ]
        return tuple(TensorSpec(name, ("batch", "length"), WHOLE) for name in names)
    shapes: dict[str, tuple[int | str, ...]] = {
        "pixel_values": ("batch", getattr(config, "num_channels", 3), "height", "width"),
        "input_features": ("batch", "features", "frames"),
    }
    return (TensorSpec(name, shapes.get(name, ("batch", "length")), FLOAT),)
