"""Open whatever the user calls MODEL.

    source = open_source(model, weights)
    samples = read_samples(data, source.expects, options)
    captured = source.capture(samples.examples())

An .onnx file is opened and captured without loading torch.
"""

import os
import re
from dataclasses import replace
from pathlib import Path

from edge8.exporters.errors import Edge8Error
from edge8.exporters.sources.folder import open_folder, read_config
from edge8.exporters.sources.hints import Hints
from edge8.exporters.sources.onnx_file import open_onnx
from edge8.exporters.sources.source import Source
from edge8.exporters.sources.tflite_file import open_tflite

KINDS = "an .onnx, .tflite or .pt2 file, a model's folder, or package.module:factory"
FACTORY = re.compile(r"(.+\.py|[\w.]+):[A-Za-z_][\w.]*")


def open_source(model: object, weights: str | os.PathLike[str] | None = None) -> Source:
    """Open a path, "package.module:factory", a `torch.nn.Module` or an `ExportedProgram`."""
    weights = None if weights is None else Path(weights)
    if not isinstance(model, str | os.PathLike):
        _refuse_weights(weights)
        return _open_object(model)
    path = Path(model)
    if not path.exists() and FACTORY.fullmatch(str(model)):
        from edge8.exporters.sources.factory import open_factory

        return open_factory(str(model), weights)
    if not path.exists():
        raise Edge8Error(f"the model {path} does not exist. Give {KINDS}.")
    if path.is_dir():
        _refuse_weights(weights)
        return open_folder(path)
    match path.suffix.lower():
        case ".onnx":
            _refuse_weights(weights)
            source, voice = open_onnx(path), read_config(path.with_name(f"{path.name}.json"))
            if rate := isinstance(voice, dict) and voice.get("audio", {}).get(
                "sample_rate"
            ):  # as Piper saves it
                return replace(source, hints=Hints("sound", sample_rate=rate))
            return source
        case ".tflite":
            _refuse_weights(weights)
            return open_tflite(path)
        case ".keras" | ".h5" | ".pb":
            raise Edge8Error(
                f"{path} is a Keras or TensorFlow model. Give it as a float .tflite file, which "
                "tf.lite.TFLiteConverter writes when no optimizations are set."
            )
        case ".pt2":
            from edge8.exporters.sources.pt2 import open_pt2

            _refuse_weights(weights)
            return open_pt2(path)
        case ".pt" | ".pth" | ".bin" | ".ckpt" | ".safetensors":
            raise Edge8Error(
                f"{path} is a checkpoint, which does not say how to build the model. Name a "
                f"function that builds it: package.module:factory --weights {path}"
            )
    raise Edge8Error(f"{path} is not a kind of model that edge8 reads. Give {KINDS}.")


def _open_object(model: object) -> Source:
    import torch

    from edge8.exporters.sources.exported import open_program
    from edge8.exporters.sources.module import open_module

    if isinstance(model, torch.export.ExportedProgram):
        return open_program(model)
    if isinstance(model, torch.nn.Module):
        return open_module(model)
    raise Edge8Error(f"a {type(model).__name__} is not a model. Give a torch.nn.Module, {KINDS}.")


def _refuse_weights(weights: Path | None) -> None:
    if weights is not None:
        raise Edge8Error(
            "--weights goes with package.module:factory, and this model has its own. Leave it out."
        )
