"""The scripts in examples/, on tiny models that need no download."""

import runpy
from pathlib import Path

import numpy as np
import pytest
import torch
from graph_checks import sqnr
from PIL import Image

from edge8.exporters.runtimes.open import open_file
from edge8.models import load_digits


def example(name):
    return runpy.run_path(str(Path(__file__).parents[1] / "examples" / f"{name}.py"))


def check(result, out, model, feed, least):
    with torch.no_grad():
        expected = model.eval()(*map(torch.from_numpy, feed.values()))
    expected = expected["embedding"] if isinstance(expected, dict) else expected
    assert result.report.ok
    assert (out / "report.html").exists()
    assert len(result.files) == 2
    for path in result.files.values():
        runner = open_file(out / path.name)
        named = dict(zip((spec.name for spec in runner.inputs), feed.values(), strict=True))
        assert sqnr(expected, runner.run(named)[0]) > least


def test_swiglu_network(tmp_path):
    script = example("swiglu_network")
    result = script["quantize"](tmp_path)
    x, labels = script["points"](400)
    assert result.report.ok
    for path in result.files.values():
        (scores,) = open_file(tmp_path / path.name).run({"input": x.numpy()})
        assert (scores.argmax(1) == labels.numpy()).mean() > 0.8


@pytest.mark.networks
def test_timm_classifier(tmp_path):
    timm = pytest.importorskip("timm")
    torch.manual_seed(0)
    small = {"input_size": (3, 32, 32), "crop_pct": 1.0, "mean": (0.5,) * 3, "std": (0.5,) * 3}
    model = timm.create_model("test_efficientnet", num_classes=10, pretrained_cfg_overlay=small)
    pixels = np.random.default_rng(0).integers(256, size=(64, 32, 32, 3), dtype=np.uint8)
    (photos := tmp_path / "photos").mkdir()
    for index, image in enumerate(pixels):
        Image.fromarray(image).save(photos / f"{index}.png")
    x = pixels.transpose(0, 3, 1, 2).astype(np.float32) / 127.5 - 1
    result = example("timm_classifier")["quantize"](model, photos, tmp_path / "out")
    check(result, tmp_path / "out", model, {"x": x}, 20)


@pytest.mark.networks
def test_hugging_face_encoder(tmp_path):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghijklmnopqrstuvwxyz"]
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    encoder = transformers.BertModel(
        transformers.BertConfig(vocab_size=64, num_hidden_layers=1, **sizes)
    )
    tokenizer = transformers.BertTokenizer({word: index for index, word in enumerate(words)})
    for part in (encoder, tokenizer):
        part.save_pretrained(tmp_path / "model")
    random = np.random.default_rng(0)
    lines = [" ".join(random.choice(words[5:], length)) for length in [3, 9, 5, 12] * 32]
    (tmp_path / "sentences.txt").write_text("\n".join(lines))
    script = example("hugging_face_encoder")
    result = script["quantize"](tmp_path / "model", tmp_path / "sentences.txt", tmp_path / "out")
    tokens = tokenizer(["e d g e", "i n t"], padding="max_length", max_length=16)
    feed = {key: np.array(tokens[key]) for key in ("input_ids", "attention_mask")}
    check(result, tmp_path / "out", script["SentenceEncoder"](encoder), feed, 25)


@pytest.mark.networks
def test_whisper_decoder_gives_the_models_own_logits():
    transformers = pytest.importorskip("transformers")
    sizes = {
        f"{side}_{key}": 2
        for side in ("encoder", "decoder")
        for key in ("layers", "attention_heads")
    }
    whisper = transformers.WhisperForConditionalGeneration(
        transformers.WhisperConfig(d_model=16, init_std=0.3, **sizes)
    ).eval()
    decoder, sound, tokens = (
        example("whisper_speech")["Decoder"](whisper),
        torch.randn(1, 9, 16),
        torch.tensor([[5, 900, 7]]),
    )
    with torch.no_grad():
        expected = whisper(encoder_outputs=(sound,), decoder_input_ids=tokens).logits[0]
        found = [decoder(tokens[:, i], torch.tensor([i]), sound)["logits"][0] for i in range(3)]
    assert sqnr(expected, torch.stack(found)) > 80


def test_training_loop(tmp_path):
    network, result = example("training_loop")["quantize"](tmp_path)
    images = load_digits().test_images
    with torch.no_grad():
        exact, own = (model(torch.tensor(images)) for model in (network.origin.model, network))
    written = open_file(result.files["litert"]).run({"input": images})[0]
    assert result.report.ok
    assert sqnr(exact, written) == pytest.approx(sqnr(exact, own.numpy()), abs=1)
    assert sqnr(own, written) > sqnr(exact, written) + 6
