import json

import numpy as np
import pytest
import torch
from graph_checks import normal, parsed, sqnr
from PIL import Image

import edge8
from edge8.exporters.runtimes.open import open_file


def pictures(folder):
    pixels = np.random.default_rng(0).integers(256, size=(60, 40, 48, 3), dtype=np.uint8)
    (folder / "photos").mkdir()
    for index, image in enumerate(pixels):
        Image.fromarray(image).save(folder / "photos" / f"{index}.png")
    return folder / "photos"


def test_an_onnx_file_comes_with_its_folders_preprocessing(tmp_path):
    (folder := tmp_path / "net" / "onnx").mkdir(parents=True)
    text = "(float[b,3,h,w] x) => (float[b,4,h,w] y) { y = Conv(x, k) }"
    parsed(text, folder / "model.onnx", k=normal(4, 3, 1, 1))
    (folder / "model_quantized.onnx").touch()
    steps = {"size": {"shortest_edge": 20}, "do_center_crop": True, "crop_size": 16, "resample": 3}
    steps |= {"image_mean": [0.4] * 3, "image_std": [0.2] * 3}
    (folder.parent / "preprocessor_config.json").write_text(json.dumps(steps))
    (folder.parent / "config.json").write_text('{"model_type": "any"}')
    record = edge8.quantize(
        folder.parent, pictures(tmp_path), "litert"
    ).report.context.preprocessing
    assert [record[key] for key in ("resize", "crop", "interpolation", "mean")] == [
        20,
        [16, 16],
        "bicubic",
        [0.4] * 3,
    ]


@pytest.mark.networks
def test_a_timm_folder(tmp_path):
    timm = pytest.importorskip("timm")
    small = {"input_size": (3, 32, 32), "crop_pct": 1.0, "interpolation": "bilinear"}
    model = timm.create_model("test_resnet", num_classes=10, pretrained_cfg_overlay=small).eval()
    timm.models.save_for_hf(model, tmp_path / "net", safe_serialization=True)
    result = edge8.quantize(tmp_path / "net", pictures(tmp_path), "litert")
    assert result.report.context.preprocessing["crop"] == [32, 32]
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    x = torch.stack([prepare(Image.open(path)) for path in (tmp_path / "photos").iterdir()])
    assert sqnr(model(x).detach(), open_file(result.files["litert"]).run({"x": x.numpy()})[0]) > 25


@pytest.mark.networks
def test_no_code_in_a_folder_runs(tmp_path):
    pytest.importorskip("transformers")
    config = {"architectures": ["OwnModel"], "auto_map": {"AutoModel": "own.OwnModel"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(edge8.Edge8Error, match="runs no code"):
        edge8.quantize(tmp_path, normal(40, 3))
    assert not (tmp_path / "ran").exists()
