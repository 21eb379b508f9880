"""A detector of bright squares, in the form of an Ultralytics export, and pictures for it."""

import json

import numpy as np
import onnx
import torch
from graph_checks import traced
from PIL import Image
from torch import nn
from torch.nn import functional as F

SIDE, SQUARE = 96, 16


class SquareFinder(nn.Module):
    """Red is class 0 and green class 1. Its anchors follow from the input's size."""

    def forward(self, x):
        colours = torch.tensor([[1.0, -1, 0], [-1, 1, 0]]).reshape(2, 3, 1, 1).expand(2, 3, 8, 8)
        cover = F.conv2d(F.avg_pool2d(x, 2), colours / 64, stride=2, padding=4)
        rows, columns = torch.meshgrid(
            *(torch.arange(n) * 4.0 for n in cover.shape[2:]), indexing="ij"
        )
        anchors = torch.stack([columns, rows, 0 * rows + SQUARE, 0 * rows + SQUARE]).flatten(1)
        boxes = F.conv2d(cover, torch.full((4, 2, 1, 1), 0.1)).flatten(2) + anchors
        return torch.cat([boxes, (20 * cover - 16.5).sigmoid().flatten(2)], 1)


def yolo_file(folder):
    axes = {"input": {2: "height", 3: "width"}}
    path = traced(
        SquareFinder(), folder / "yolo.onnx", np.zeros((1, 3, SIDE, SIDE), "f4"), dynamic_axes=axes
    )
    about = {"author": "Ultralytics", "task": "detect", "imgsz": f"[{SIDE}, {SIDE}]"}
    onnx.helper.set_model_props(
        model := onnx.load(path), about | {"names": "{0: 'red', 1: '<b>green'}"}
    )
    onnx.save(model, path)
    return path


def photos(folder, count=60):
    """Twice as wide as the input and as high, with their labels in COCO's form and in YOLO's."""
    random, images, boxes = np.random.default_rng(0), [], []
    for name in ("photos", "yolo"):
        (folder / name).mkdir()
    for index in range(count):
        grey = random.integers(0, 200, (6, 12, 1), np.uint8).repeat(16, 0).repeat(16, 1)
        pixels, kind = grey.repeat(3, 2), index % 2
        top, left = 8 * random.integers(0, 8), 8 * random.integers(0, 20)
        pixels[top : top + 32, left : left + 32] = np.eye(3)[kind] * random.integers(225, 256)
        Image.fromarray(pixels).save(folder / "photos" / f"{index}.png")
        box = [int(left + random.integers(5)), int(top), 32, 32]  # labels are never exact
        images.append({"id": index, "file_name": f"{index}.png", "width": 192, "height": 96})
        boxes.append(
            {
                "id": index + 1,
                "image_id": index,
                "category_id": 5 + kind,
                "bbox": box,
                "area": 1024,
                "iscrowd": 0,
            }
        )
        (folder / "yolo" / f"{index}.txt").write_text(
            f"{kind} {(box[0] + 16) / 192} {(top + 16) / 96} {32 / 192} {32 / 96}\n"
        )
    record = {"images": images, "annotations": boxes, "categories": [{"id": 5}, {"id": 6}]}
    (folder / "coco.json").write_text(json.dumps(record))
    return folder / "photos"
