"""Quantise an Ultralytics export on a folder of photographs, and draw the int8 file's boxes.

python examples/yolo_detector.py yolov8n.onnx photos/ out/
"""

import json
import sys
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter
from ai_edge_litert.tools import flatbuffer_utils
from PIL import Image, ImageDraw, ImageOps

import edge8


def detector(path):
    """What an application does with the file. It needs LiteRT, and nothing of edge8."""
    flat = flatbuffer_utils.read_model(str(path))
    entry = next(entry for entry in flat.metadata if entry.name == b"edge8")
    about = json.loads(bytes(flat.buffers[entry.buffer].data))
    run, (height, width) = (
        Interpreter(str(path)).get_signature_runner(),
        about["preprocessing"]["letterbox"],
    )

    def detect(photo):
        pixels = np.asarray(ImageOps.pad(photo, (width, height), Image.BILINEAR, (114,) * 3))
        codes = run(**{about["inputs"][0]["name"]: pixels[None]})
        parts = [
            p["scale"] * (codes[p["name"]] - np.float32(p["zero_point"])) for p in about["outputs"]
        ]
        rows = np.concatenate(parts, about["outputs"][0].get("axis", 0))[0].T
        rows = rows[rows[:, 4:].max(1) > 0.25]
        factor = min(width / photo.width, height / photo.height)
        centres = (rows[:, :2] - (width / 2, height / 2)) / factor + np.divide(photo.size, 2)
        boxes = np.hstack(
            [centres - rows[:, 2:4] / factor / 2, centres + rows[:, 2:4] / factor / 2]
        )
        kept = []
        for box in boxes[np.argsort(-rows[:, 4:].max(1))]:
            if all(overlap(box, other) < 0.45 for other in kept):
                kept.append(box)
        return kept

    return detect


def overlap(a, b):
    both = (np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2])).clip(0).prod()
    return both / ((a[2:] - a[:2]).prod() + (b[2:] - b[:2]).prod() - both)


def main(model, photos, out):
    # The export's metadata gives the task, the size, the letterbox and the scaling.
    result = edge8.quantize(model, photos, "litert", io="uint8", out=out)
    print(result.report)
    detect, found = detector(result.files["litert"]), {}
    for path in sorted(Path(photos).iterdir())[:16]:
        photo = ImageOps.exif_transpose(Image.open(path)).convert("RGB")
        found[path.name] = detect(photo)
        for box in found[path.name]:
            ImageDraw.Draw(photo).rectangle(box.tolist(), outline="lime", width=3)
        photo.save(Path(out, f"{path.stem}.boxes.png"))
    return result, found


if __name__ == "__main__":
    main(*sys.argv[1:4])
