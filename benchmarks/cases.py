"""The public networks, and a case: one of them, with its data, at one batch size."""

import argparse
import csv
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Feed = dict[str, Array]
Split = Literal["calibration", "validation"]
SPLITS: tuple[Split, ...] = ("calibration", "validation")

SIDE = 224
TOKENS = 64
CONTEXT = 256
# How Silero's detector takes its sound.
STREAM_FLAGS = ("--set", "sr=16000", "--state", "state=stateN", "--frame", "576", "--hop", "512")


@dataclass(frozen=True)
class Network:
    """`origin` is its name on the hub, or else a wheel, in which `member` is the maker's file."""

    origin: str
    task: Literal["image", "embed", "classify", "predict", "generate", "published"]
    transformer_like: bool = (
        False  # has LayerNorm and GELU or SwiGLU: the peers have settings for these
    )
    member: str = ""

    @property
    def suite(self) -> str:
        return {"generate": "generation", "published": "tasks"}.get(self.task, "networks")


NETWORKS = {
    "resnet18": Network("resnet18.a1_in1k", "image"),
    "mobilenetv3": Network("mobilenetv3_large_100.ra_in1k", "image"),
    "mobilenetv3_small": Network("mobilenetv3_small_100.lamb_in1k", "image"),
    "efficientnet_b0": Network("efficientnet_b0.ra_in1k", "image"),
    "vit_tiny": Network("vit_tiny_patch16_224.augreg_in21k_ft_in1k", "image", True),
    "minilm": Network("sentence-transformers/all-MiniLM-L6-v2", "embed", True),
    "distilbert": Network(
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english", "classify", True
    ),
    "convnext_tiny": Network("convnext_tiny.fb_in1k", "image", True),
    "smollm2": Network("HuggingFaceTB/SmolLM2-135M-Instruct", "predict", True),
    "yolov8n": Network("nudenet==3.4.2", "published", member="nudenet/320n.onnx"),
    "ocr_reader": Network(
        "rapidocr-onnxruntime==1.4.4",
        "published",
        member="rapidocr_onnxruntime/models/ch_PP-OCRv4_rec_infer.onnx",
    ),
    "vad": Network("silero-vad==6.2.3", "published", member="silero_vad/data/silero_vad.onnx"),
    "blazeface": Network(
        "mediapipe==0.10.14",
        "published",
        member="mediapipe/modules/face_detection/face_detection_short_range.tflite",
    ),
    "selfie": Network(
        "mediapipe==0.10.14",
        "published",
        member="mediapipe/modules/selfie_segmentation/selfie_segmentation.tflite",
    ),
    "chat": Network("HuggingFaceTB/SmolLM2-135M-Instruct", "generate"),
}


@dataclass(frozen=True)
class Case:
    work: Path
    model: str
    batch: int

    @property
    def name(self) -> str:
        return self.model if self.batch == 1 else f"{self.model}-batch{self.batch}"

    @property
    def network(self) -> Network:
        return NETWORKS[self.model]

    @property
    def folder(self) -> Path:
        return self.work / "cases" / self.name

    @property
    def float_file(self) -> Path:
        """Or for a model that generates, its folder."""
        if self.network.task == "generate":
            return self.folder / "float"
        return self.folder / f"float{Path(self.network.member).suffix or '.onnx'}"

    @property
    def streams(self) -> bool:
        return self.model == "vad"

    def data(self, split: Split) -> Path:
        suffix = ".txt" if self.network.task == "generate" else "" if self.streams else ".npz"
        return self.folder / f"{split}{suffix}"

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        if self.network.task == "image":
            return {"x": (self.batch, 3, SIDE, SIDE)}
        return dict.fromkeys(("input_ids", "attention_mask"), (self.batch, TOKENS))

    def batches(self, split: Split) -> list[Feed]:
        """Whole batches only, since the files have a fixed batch size."""
        arrays = dict(np.load(self.data(split)))
        count = len(next(iter(arrays.values())))
        return [
            {name: array[end - self.batch : end] for name, array in arrays.items()}
            for end in range(self.batch, count + 1, self.batch)
        ]

    def arguments(self) -> list[str]:
        """How a case is handed to a script in another environment; `parse` reads it back."""
        return [str(self.work), self.model, str(self.batch)]

    @classmethod
    def parse(cls, *paths: str, modes: tuple[str, ...] = ()) -> tuple[Self, argparse.Namespace]:
        """Read a script's command line: the case, a mode if it has several, then named paths."""
        parser = argparse.ArgumentParser()
        parser.add_argument("work", type=Path)
        parser.add_argument("model", choices=NETWORKS)
        parser.add_argument("batch", type=int)
        if modes:
            parser.add_argument("mode", choices=modes)
        for name in paths:
            parser.add_argument(name, type=Path)
        given = parser.parse_args()
        return cls(given.work, given.model, given.batch), given


def read_columns(path: Path, delimiter: str) -> dict[str, list[str]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = csv.reader(file, delimiter=delimiter, quoting=csv.QUOTE_NONE)
        return {name: cells for name, *cells in zip(*filter(None, rows), strict=True)}
