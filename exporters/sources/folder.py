"""A folder from Hugging Face or timm, as it was saved. None of its code runs."""

import json
import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from edge8.exporters.errors import Edge8Error, blamed_on
from edge8.exporters.sources.hints import Hints
from edge8.exporters.sources.onnx_file import open_onnx
from edge8.exporters.sources.source import Source, digest_files

# By a word in the name of the model's class.
TASKS = {
    "ObjectDetection": "detection",
    "SemanticSegmentation": "segmentation",
    "ForCTC": "text",
    "Classification": "classification",
}
# By Pillow's number.
FILTERS = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "area"}


def open_folder(folder: Path) -> Source:
    config, weights = read_config(folder / "config.json"), sorted(folder.glob("*.safetensors"))
    with blamed_on(folder, "its configuration is not as its library saves it", "Save it again."):
        hints = _hints(folder, config)
    if config and weights:
        from edge8.exporters.sources.pretrained import open_pretrained

        source = open_pretrained(
            folder,
            config,
            *(read_config(folder / name) for name in ("modules.json", "1_Pooling/config.json")),
        )
        files = (folder / "config.json", *weights)
        source = replace(source, files=files, digest=lambda: digest_files(files))
    else:
        source = open_onnx(_onnx_file(folder))
    return replace(source, stem=stem_of(folder), hints=hints if config else source.hints)


def stem_of(folder: Path) -> str:
    if folder.resolve().parent.name == "snapshots":  # a download cache: models--OWNER--NAME
        return folder.resolve().parents[1].name.rpartition("--")[2]
    return folder.resolve().name


def generates(model: object) -> bool:
    """Whether it is the folder of a causal language model."""
    if not (isinstance(model, str | os.PathLike) and any(Path(model).glob("*.safetensors"))):
        return False
    kinds = read_config(Path(model, "config.json")).get("architectures") or ()
    return any(kind.endswith(("ForCausalLM", "LMHeadModel")) for kind in kinds)


def read_config(path: Path) -> Any:
    with blamed_on(path, "it is not JSON", "Save or copy it again."):
        return json.loads(path.read_bytes()) if path.is_file() else {}


def _onnx_file(folder: Path) -> Path:
    files = [*folder.glob("*.onnx"), *folder.glob("onnx/*.onnx")]
    for found in ([file for file in files if file.name == "model.onnx"], files):
        if len(found) == 1:
            return found[0]
    if files:
        names = ", ".join(sorted(file.name for file in files))
        raise Edge8Error(f"{folder} holds several ONNX files ({names}). Name one as the model.")
    pickled = [*folder.glob("*.bin"), *folder.glob("*.pth")]
    raise Edge8Error(
        f"the model {folder} is a folder with no .onnx file, nor config.json and safetensors. "
        + ("Its weights are a pickle: save them as safetensors." if pickled else "Check the path.")
    )


def _hints(folder: Path, config: dict[str, Any]) -> Hints:
    if timm := config.get("pretrained_cfg"):
        size = timm["input_size"][1:]
        larger = [int(side / timm.get("crop_pct", 1)) for side in size]
        resize = (*larger,) if timm.get("crop_mode") == "squash" else min(larger)
        images = {"mean": timm["mean"], "std": timm["std"], "resize": resize, "crop": (*size,)}
        return Hints(
            "classification" if config.get("num_classes") else "embedding",
            images=images | {"interpolation": timm.get("interpolation")},
        )
    kind = "".join(config.get("architectures") or ())
    task = next((task for word, task in TASKS.items() if word in kind), None)
    names = {int(number): name for number, name in config.get("id2label", {}).items()}
    if task == "text":
        vocabulary = read_config(folder / "vocab.json").items()
        names = {
            n: "" if text.startswith("<") else text.replace("|", " ") for text, n in vocabulary
        }
    elif task == "classification" and len(names) == 1:
        task = None  # a score, as a reranker gives
    elif config.get("problem_type") == "multi_label_classification":
        task = "multi-label"
    return Hints(
        "embedding"
        if (folder / "modules.json").is_file() and not task and "For" not in kind
        else task,
        tuple(names.get(number, "") for number in range(max(names, default=-1) + 1)),
        _images(read_config(folder / "preprocessor_config.json")),
        folder if (folder / "tokenizer.json").is_file() else None,
        partial(_extractor, folder)
        if "sampling_rate" in read_config(folder / "preprocessor_config.json")
        else None,
    )


def _extractor(folder: Path) -> Any:
    from edge8.exporters.sources.pretrained import library

    kind = library("transformers").AutoFeatureExtractor
    return kind.from_pretrained(folder, local_files_only=True, trust_remote_code=False)


def _images(config: dict[str, Any]) -> dict[str, Any]:
    """A size that follows each picture's shape, as DETR's does, becomes a square."""
    if not (size := config.get("size")):
        return {}
    if isinstance(size, dict):
        size = size.get("shortest_edge") or (size["height"], size["width"])
    crop = config.get("crop_size") if config.get("do_center_crop") else None
    crop = (crop["height"], crop["width"]) if isinstance(crop, dict) else crop
    if isinstance(size, int) and (share := config.get("crop_pct")) and size < 384:
        size, crop = int(size / share), size
    images = {
        "resize": (size, size) if isinstance(size, int) and not crop else size,
        "crop": crop,
        "interpolation": FILTERS.get(config.get("resample", 2)),
        "bgr": bool(config.get("do_flip_channel_order")),
    }
    if config.get("do_normalize", "image_mean" in config):
        return images | {"mean": config["image_mean"], "std": config["image_std"]}
    return images | {"preprocess": "unit" if config.get("do_rescale", True) else "raw"}
