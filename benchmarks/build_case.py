"""Write a case's float.onnx, calibration.npz, validation.npz and, if it has any, labels.npy."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps

from benchmarks.build_published import build_published
from benchmarks.cases import SIDE, SPLITS, TOKENS, Array, Case, Feed, Network, read_columns
from benchmarks.networks import load

CALIBRATION_TEXTS = 128
VALIDATION_WINDOWS = 32  # a language model's output is 13 MB a window


@dataclass(frozen=True)
class Data:
    calibration: Feed
    validation: Feed
    labels: Array | None = None


def read_images(folder: Path, config: dict[str, Any]) -> Data:
    mean, deviation = (np.reshape(config[key], (3, 1, 1)) for key in ("mean", "std"))

    def read(path: Path) -> Array:
        with Image.open(path) as image:
            square = ImageOps.fit(image.convert("RGB"), (SIDE, SIDE))
        pixels = np.moveaxis(np.asarray(square), -1, 0) / 255
        return np.asarray((pixels - mean) / deviation, np.float32, order="C")

    table = read_columns(folder / "labels.csv", ",")
    return Data(
        {"x": np.stack([read(path) for path in sorted((folder / "calibration").iterdir())])},
        {"x": np.stack([read(folder / "validation" / name) for name in table["file"]])},
        np.array(table["label"], np.int64),
    )


def read_sentences(folder: Path, network: Network) -> Data:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(network.origin)

    def padded(sentences: list[str]) -> Feed:
        encoded = tokenizer(sentences, max_length=TOKENS, padding="max_length", truncation=True)
        return {key: np.array(encoded[key], np.int64) for key in ("input_ids", "attention_mask")}

    def windows(sentences: list[str], most: int) -> Feed:
        tokens = np.array(tokenizer(" ".join(sentences)).input_ids, np.int64)
        whole = tokens[: len(tokens) - len(tokens) % TOKENS].reshape(-1, TOKENS)[:most]
        return {"input_ids": whole, "attention_mask": np.ones_like(whole)}

    seen = read_columns(folder / "calibration.tsv", "\t")["sentence"]
    unseen = read_columns(folder / "validation.tsv", "\t")
    if network.task == "predict":
        validation = windows(unseen["sentence"], VALIDATION_WINDOWS)
        return Data(windows(seen, CALIBRATION_TEXTS), validation)
    labels = np.array(unseen["label"], np.int64) if network.task == "classify" else None
    return Data(padded(seen[:CALIBRATION_TEXTS]), padded(unseen["sentence"]), labels)


def main() -> None:
    case, given = Case.parse("data")
    case.folder.mkdir(parents=True, exist_ok=True)
    builders = {"tasks": build_published, "generation": build_chat, "networks": build_network}
    builders[case.network.suite](case, given.data)


def build_chat(case: Case, folder: Path) -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    for split, name in zip(SPLITS, ("calibration.txt", "test.txt"), strict=True):
        shutil.copyfile(folder / "wikitext2" / name, case.data(split))
    for kind in (AutoTokenizer, AutoModelForCausalLM):
        kind.from_pretrained(case.network.origin).save_pretrained(case.folder / "unfinished")
    (case.folder / "unfinished").replace(case.float_file)


def build_network(case: Case, folder: Path) -> None:
    module: Any = load(case.network)
    if case.network.task == "image":
        data = read_images(folder / "images", module.pretrained_cfg)
    else:
        data = read_sentences(folder / "sst2", case.network)

    np.savez(case.folder / "calibration.npz", allow_pickle=False, **data.calibration)
    np.savez(case.folder / "validation.npz", allow_pickle=False, **data.validation)
    if data.labels is not None:
        np.save(case.folder / "labels.npy", data.labels)
    # The float file marks a case as built, so it appears last and whole.
    unfinished = case.folder / "unfinished.onnx"
    torch.onnx.export(
        module,
        tuple(torch.from_numpy(array[: case.batch]) for array in data.calibration.values()),
        unfinished,
        input_names=list(data.calibration),
        output_names=["y"],
        opset_version=20,
        external_data=False,
        verbose=False,
    )
    unfinished.replace(case.float_file)


if __name__ == "__main__":
    main()
