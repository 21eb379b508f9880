"""The arguments and flags that commands share.

    @with_data_options
    def quantize(model: Model, data: Data, options: DataOptions, out: OutFolder = ...) -> None:

gives the command every data flag, and hands them to it as one `DataOptions`.
"""

import functools
import inspect
import re
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from edge8.calibration.data.options import DataOptions, Interpolation, Preset, Size, TaskName
from edge8.exporters.errors import Edge8Error


def _flag(metavar: str, text: str) -> Any:
    return typer.Option(metavar=metavar, help=text, show_default=False)


_DATA = _flag(
    "PATH", "Samples: .npy, .npz, a folder of images, sounds or arrays, a table, or text."
)

Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="An .onnx, .tflite or .pt2 file, a model's folder, or package.module:factory.",
    ),
]
Weights = Annotated[Path | None, _flag("FILE", "A state dict or safetensors file for the factory.")]
Data = Annotated[Path, _DATA]
OptionalData = Annotated[Path | None, _DATA]
Validate = Annotated[Path | None, _flag("PATH", "Samples to measure on, in any form of --data.")]
Labels = Annotated[
    Path | None,
    _flag("PATH", "Labels: rows, .npy, COCO's .json, or a folder of masks or YOLO files."),
]
Task = Annotated[
    TaskName | None,
    typer.Option(help="What to judge the model by, if it does not show.", show_default=False),
]
Classes = Annotated[
    Path | None, _flag("FILE", "The names of its classes or characters, one a line.")
]
OutFolder = Annotated[Path, typer.Option(metavar="DIR", help="The folder to write into.")]


def _data_options(
    preprocess: Annotated[
        Preset | None, typer.Option(help="How pixels become the model's input.")
    ] = None,
    resize: Annotated[
        str | None, _flag("N|HxW", "Resize images: the short side to N, or both sides.")
    ] = None,
    crop: Annotated[str | None, _flag("N|HxW", "Keep the centre of each image.")] = None,
    letterbox: Annotated[
        bool | None, typer.Option(help="Fit each whole image in, on grey.", show_default=False)
    ] = None,
    interpolation: Annotated[
        Interpolation | None, typer.Option(help="How images are resized.", show_default=False)
    ] = None,
    mean: Annotated[str | None, _flag("R,G,B", "Subtract this from pixels scaled to 0..1.")] = None,
    std: Annotated[str | None, _flag("R,G,B", "Then divide by this.")] = None,
    bgr: Annotated[bool, typer.Option("--bgr", help="The model takes blue first.")] = False,
    normalized: Annotated[
        bool | None,
        typer.Option(help="Whether float arrays are preprocessed already.", show_default=False),
    ] = None,
    samples: Annotated[
        int | None, _flag("N", "Use N samples, taken evenly across classes.")
    ] = None,
    tokenizer: Annotated[
        Path | None, _flag("PATH", "For text: a tokenizer.json, or its folder.")
    ] = None,
    state: Annotated[
        list[str] | None,
        _flag("IN=OUT", "An input that takes an output of the run before. May be repeated."),
    ] = None,
    setting: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="NAME=VALUE", help="Fix an input. May be repeated."),
    ] = None,
    lengths: Annotated[str | None, _flag("N,N,N", "The lengths that a TFLite file takes.")] = None,
    sample_rate: Annotated[int | None, _flag("HZ", "Resample sound to the model's rate.")] = None,
    frame: Annotated[int | None, _flag("N", "Cut sound into frames of N samples.")] = None,
    hop: Annotated[int | None, _flag("N", "The step between frames, if they overlap.")] = None,
    shape: Annotated[
        list[str] | None, _flag("[NAME=]1,3,H,W", "An input's shape. Repeat for each input.")
    ] = None,
    columns: Annotated[
        str | None, _flag("A,B,C", "A table's features, in the model's order.")
    ] = None,
    label_column: Annotated[str | None, _flag("NAME", "A table's column of labels.")] = None,
    skip_column: Annotated[
        list[str] | None, _flag("NAME", "A table's column to leave out. May be repeated.")
    ] = None,
    decimal: Annotated[
        Literal["point", "comma"] | None, typer.Option(help="A table's decimal mark.")
    ] = None,
    header: Annotated[
        bool | None,
        typer.Option(help="Whether a table's first row of numbers heads it.", show_default=False),
    ] = None,
) -> DataOptions:
    named = [text.rpartition("=") for text in shape or ()]
    shapes = {name: _numbers("--shape", axes, int) for name, _, axes in named}
    if len(shapes) < len(named):
        raise typer.BadParameter("name each input once, as in --shape input_ids=1,64")
    try:
        return DataOptions(
            preprocess=preprocess,
            resize=_size("--resize", resize),
            crop=_size("--crop", crop),
            mean=None if mean is None else _numbers("--mean", mean, float),
            std=None if std is None else _numbers("--std", std, float),
            bgr=bgr,
            normalized=normalized,
            samples=samples,
            tokenizer=tokenizer,
            shapes=shapes,
            columns=tuple(map(str.strip, columns.split(","))) if columns else (),
            label_column=label_column,
            skip_columns=tuple(skip_column or ()),
            decimal=decimal,
            header=header,
            state=_pairs("--state", state),
            settings={name: _value(text) for name, text in _pairs("--set", setting).items()},
            lengths=_numbers("--lengths", lengths, int) if lengths else (),
            sample_rate=sample_rate,
            frame=frame,
            hop=hop,
            letterbox=letterbox,
            interpolation=interpolation,
        )
    except Edge8Error as fault:
        raise typer.BadParameter(str(fault)) from fault


def with_data_options(command: Callable[..., None]) -> Callable[..., None]:
    """Replace the command's one parameter of type `DataOptions` by the data flags."""
    own = inspect.signature(command, eval_str=True).parameters
    [slot] = [name for name, parameter in own.items() if parameter.annotation is DataOptions]
    flags = inspect.signature(_data_options).parameters

    @functools.wraps(command)
    def run(**arguments: Any) -> None:
        options = _data_options(**{name: arguments.pop(name) for name in flags})
        command(**arguments, **{slot: options})

    shown = [*(own[name] for name in own if name != slot), *flags.values()]
    keywords = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in shown]
    vars(run)["__signature__"] = inspect.Signature(keywords)
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in shown}
    return run


def _numbers[T](flag: str, text: str, kind: Callable[[str], T]) -> tuple[T, ...]:
    try:
        return tuple(kind(part) for part in re.split(r"\s*[,x×]\s*|\s+", text.strip("[]() ")))
    except ValueError:
        message = f"{text!r} is not a list of numbers with commas between them"
        raise typer.BadParameter(message, param_hint=flag) from None


def _pairs(flag: str, texts: list[str] | None) -> dict[str, str]:
    pairs = dict(text.rpartition("=")[::2] for text in texts or ())
    if len(pairs) < len(texts or ()) or not all((*pairs, *pairs.values())):
        raise typer.BadParameter("name each input once, with = after it", param_hint=flag)
    return pairs


def _value(text: str) -> Any:
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    numbers = _numbers(
        "--set", text, lambda part: int(part) if part.lstrip("-").isdigit() else float(part)
    )
    return numbers if numbers[1:] else numbers[0]


def _size(flag: str, text: str | None) -> Size | None:
    match () if text is None else _numbers(flag, text, int):
        case ():
            return None
        case (side,):
            return side
        case (height, width):
            return height, width
    raise typer.BadParameter("give one number, or height and width: 224x224", param_hint=flag)
