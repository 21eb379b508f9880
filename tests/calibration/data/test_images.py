import struct
import zlib

import numpy as np
import pytest
from data_specs import stacked, takes
from PIL import Image
from torch import nn

from edge8.calibration.data.read import DataOptions, read_samples
from edge8.exporters.errors import Edge8Error
from edge8.exporters.sources.load import open_source

PIXELS = np.random.default_rng(0).integers(256, size=(4, 8, 8, 3), dtype=np.uint8)
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
NORMALIZED = ((PIXELS / 255 - MEAN) / STD).transpose(0, 3, 1, 2).astype("f4")
MODEL = takes(1, 3, 8, 8)
RAW, IMAGENET = DataOptions(preprocess="raw"), DataOptions(preprocess="imagenet")


def save(folder, names):
    for name, pixels in zip(names, PIXELS, strict=False):
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        Image.fromarray(pixels).save(folder / name, lossless=True)
    return folder


@pytest.fixture
def folder(tmp_path):
    return save(tmp_path / "photos", ["a.png", "b.BMP", "c.WebP", "d.PNG"])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"preprocess": "imagenet"}, (PIXELS / 255 - MEAN) / STD),
        ({"preprocess": "unit"}, PIXELS / 255),
        ({"preprocess": "signed"}, PIXELS / 127.5 - 1),
        ({"preprocess": "raw"}, PIXELS),
        ({"mean": MEAN, "std": [0.5], "bgr": True}, ((PIXELS / 255 - MEAN) / 0.5)[..., ::-1]),
    ],
)
@pytest.mark.parametrize("form", ["files", "uint8", "whole floats", "preprocessed"])
def test_preprocessing_is_applied_once_and_recorded(folder, form, options, expected):
    forms = {"files": folder, "uint8": PIXELS, "whole floats": PIXELS * 1.0}
    data = forms.get(form, expected.astype("f4"))
    samples = read_samples(data, MODEL, DataOptions(**options))
    np.testing.assert_allclose(stacked(samples).transpose(0, 2, 3, 1), expected, atol=1e-4)
    record = samples.preprocessing
    pixels = PIXELS[..., ::-1] if record["channels"] == "bgr" else PIXELS
    np.testing.assert_allclose((pixels / 255 - record["mean"]) / record["std"], expected, atol=1e-4)


def test_float_arrays_that_could_be_either_are_asked_about():
    with pytest.raises(Edge8Error, match="--normalized"):
        read_samples(PIXELS / 255, MODEL, IMAGENET)
    for normalized, expected in [(False, NORMALIZED), (True, PIXELS.transpose(0, 3, 1, 2) / 255)]:
        options = DataOptions(preprocess="imagenet", normalized=normalized)
        result = stacked(read_samples(PIXELS / 255, MODEL, options))
        np.testing.assert_allclose(result, expected, atol=1e-5)


def test_arrays_made_by_another_preset_are_noticed():
    with pytest.raises(Edge8Error, match="just what --preprocess signed makes"):
        read_samples(PIXELS / 127.5 - 1, MODEL, IMAGENET)


def test_other_kinds_of_model(folder):
    last = read_samples(folder, takes(1, 8, 8, 3, dtype="u1"))
    np.testing.assert_array_equal(stacked(last), PIXELS, strict=True)
    grey = read_samples(folder, open_source(nn.Conv2d(1, 1, 1)).expects, RAW)
    np.testing.assert_allclose(stacked(grey, "input")[:, 0], PIXELS @ [0.299, 0.587, 0.114], atol=1)


ORANGE = Image.new("RGB", (8, 8), (200, 100, 50))


@pytest.mark.parametrize(
    ("name", "image", "colour"),
    [
        ("grey.png", Image.new("L", (8, 8), 77), [77] * 3),
        ("deep.png", Image.fromarray(np.full((8, 8), 77 * 257, np.uint16)), [77] * 3),
        ("12 bits.png", Image.fromarray(np.full((8, 8), 3083, np.uint16)), [192] * 3),
        ("bit.png", Image.new("1", (8, 8), 1), [255] * 3),
        ("palette.png", ORANGE.quantize(), [200, 100, 50]),
        ("alpha.png", Image.new("RGBA", (16, 16), (200, 100, 50, 9)), [200, 100, 50]),
        ("print.JPEG", ORANGE.convert("CMYK"), [200, 100, 50]),
        ("large.jpg", ORANGE.resize((900, 500)), [200, 100, 50]),
    ],
)
def test_modes(tmp_path, name, image, colour):
    image.save(tmp_path / name)
    [sample] = stacked(read_samples(tmp_path, MODEL, RAW))
    np.testing.assert_allclose(sample.reshape(3, -1).T, [colour] * 64, atol=2)


@pytest.mark.parametrize("ink", [0, 255])
def test_a_drawing_on_a_transparent_ground_is_kept(tmp_path, ink):
    drawn = np.eye(8, dtype=bool)
    Image.fromarray(np.dstack([np.full((8, 8, 3), ink), 255 * drawn]).astype("u1")).save(
        tmp_path / "drawing.png"
    )
    [sample] = stacked(read_samples(tmp_path, MODEL, RAW))
    np.testing.assert_array_equal(sample[0], np.where(drawn, ink, 255 - ink))


def test_exif_rotation(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(PIXELS[0, :4])).save(tmp_path / "turned.png", exif=exif)
    result = stacked(read_samples(tmp_path, takes(1, 4, 8, 3, dtype="u1")))
    np.testing.assert_array_equal(result[0], PIXELS[0, :4])


@pytest.mark.parametrize(
    ("flags", "resized", "corner"),
    [
        ({"resize": 10, "crop": 8}, (20, 10), (6, 1)),
        ({"resize": 12}, (24, 12), (8, 2)),
        ({"resize": (8, 8)}, (8, 8), (0, 0)),
        ({"crop": 8}, (64, 32), (28, 12)),
        ({}, (16, 8), (4, 0)),
    ],
)
def test_resize_and_crop(tmp_path, flags, resized, corner):
    image = Image.fromarray(PIXELS[0]).resize((64, 32))
    image.save(tmp_path / "wide.png")
    expected = np.asarray(image.resize(resized, Image.Resampling.BILINEAR))
    expected = expected[corner[1] :, corner[0] :][:8, :8].transpose(2, 0, 1)
    result = stacked(read_samples(tmp_path, MODEL, DataOptions(preprocess="raw", **flags)))
    np.testing.assert_allclose(result[0], expected, atol=1.01)


def test_imagenet_without_a_size_is_256_then_224(folder):
    samples = read_samples(folder, None, IMAGENET)
    assert samples[0]["input"].shape == (3, 224, 224)
    assert (samples.preprocessing["resize"], samples.preprocessing["crop"]) == (256, [224, 224])


def test_classes_and_stray_files(tmp_path):
    save(tmp_path, ["dog/1.png", "dog/2.png", "dog/more/3.png", "cat/1.png"])
    for stray in (".DS_Store", "cat/Thumbs.db", "cat/._1.png", "__MACOSX/1.png", "notes.txt"):
        (tmp_path / stray).parent.mkdir(exist_ok=True)
        (tmp_path / stray).write_text("stray")
    (tmp_path / "dog" / "loop").symlink_to(tmp_path)
    samples = read_samples(tmp_path, MODEL, RAW)
    assert samples.names == ["cat/1.png", "dog/1.png", "dog/2.png", "dog/more/3.png"]
    assert (samples.classes, samples.labels.tolist()) == (("cat", "dog"), [0, 1, 1, 1])
    few = read_samples(tmp_path, MODEL, DataOptions(preprocess="raw", samples=2))
    assert few.labels.tolist() == [0, 1]


def test_validation_classes_keep_the_calibration_numbers(tmp_path):
    first = read_samples(save(tmp_path / "a", ["ant/1.png", "bee/1.png", "cat/1.png"]), MODEL, RAW)
    second = read_samples(save(tmp_path / "b", ["bee/1.png", "cat/1.png"]), MODEL, RAW, like=first)
    assert second.labels.tolist() == [1, 2]


def test_numbered_folders_are_their_own_classes(tmp_path):
    samples = read_samples(save(tmp_path, ["10/a.png", "2/a.png"]), MODEL, RAW)
    assert samples.labels.tolist() == [10, 2]


@pytest.mark.parametrize(
    ("expects", "flags", "message"),
    [
        (MODEL, {}, "does not guess"),
        (MODEL, {"resize": 8}, "does not guess"),
        (MODEL, {"mean": [124, 116, 104]}, "Divide them by 255"),
        (MODEL, {"mean": [0.5, 0.5]}, "3 channel"),
        (MODEL, {"preprocess": "unit", "crop": 4}, r"model takes \(8, 8\)"),
        (takes(1, 3, 9, 9), {"preprocess": "unit", "crop": 9}, r"a\.png: .*--resize 9"),
        (takes(1, 64), {"preprocess": "unit"}, "not an image"),
    ],
)
def test_wrong_flags(folder, expects, flags, message):
    with pytest.raises(Edge8Error, match=message):
        read_samples(folder, expects, DataOptions(**flags))


def test_arrays_are_not_guessed_at_either():
    with pytest.raises(Edge8Error, match="does not guess"):
        read_samples(PIXELS, MODEL)
    with pytest.raises(Edge8Error, match="for one image input"):
        read_samples(np.ones((2, 4)), takes(1, 4), IMAGENET)


def test_faulty_folders(tmp_path, folder):
    (tmp_path / "empty").mkdir()
    with pytest.raises(Edge8Error, match="empty holds no JPEG"):
        read_samples(tmp_path / "empty", MODEL, RAW)
    ORANGE.resize((9, 9)).save(folder / "e.png")
    with pytest.raises(Edge8Error, match=r"e\.png: .*--resize and --crop"):
        read_samples(folder, None, RAW)
    whole = (folder / "a.png").read_bytes()
    for size in (len(whole) // 2, 0):
        (folder / "a.png").write_bytes(whole[:size])
        with pytest.raises(Edge8Error, match=r"a\.png: it is truncated"):
            read_samples(folder, MODEL, RAW)


@pytest.mark.parametrize("side", [12_500, 100_000])
def test_too_many_pixels_are_refused_from_the_header(folder, side):
    whole = (folder / "a.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + whole[24:29]
    claim = whole[:12] + header + struct.pack(">I", zlib.crc32(header)) + whole[33:]
    (folder / "a.png").write_bytes(claim)
    with pytest.raises(Edge8Error, match=r"a\.png: it has over 150,000,000 pixels"):
        read_samples(folder, MODEL, RAW)
