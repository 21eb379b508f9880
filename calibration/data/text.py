"""Text, one sample a line."""

import json
import re
import unicodedata
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from edge8.calibration.data.matching import signature
from edge8.calibration.data.options import DataOptions
from edge8.calibration.data.samples import Samples
from edge8.calibration.data.shapes import Expected, named_shapes
from edge8.calibration.data.stored import Spool
from edge8.exporters.boundary import Feed, TensorSpec
from edge8.exporters.errors import Edge8Error

LONGEST = 512  # tokens, where neither the model nor the tokenizer sets a length
USUAL_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
ROLES = {"mask": "mask", "type|segment": "types", "position": "positions"}


def read_text(
    lines: Iterable[str], expected: Expected, options: DataOptions
) -> tuple[Samples, tuple[TensorSpec, ...]]:
    path = Path(options.tokenizer or "")
    path = path / "tokenizer.json" if path.is_dir() else path
    definition, config = _read_definition(path)
    specs = _token_inputs(expected, options)
    roles = [_role(spec.name) for spec in specs]
    if roles.count("ids") != 1 or any(len(spec.shape) != 2 for spec in specs):
        raise Edge8Error(
            f"text gives token ids, a mask, token types and positions, but the model takes "
            f"{', '.join(spec.name for spec in specs)}. Give an .npz file with one array for each."
        )
    length = next((spec.shape[1] for spec in specs if isinstance(spec.shape[1], int)), None)
    own = (definition.get("truncation") or {}).get("max_length") or config.get("model_max_length")
    longest = length or (int(own) if own and own < 10**6 else LONGEST)
    tokenizer = _build(definition, longest, path)
    padding = _pad_id(tokenizer, definition, config, "mask" in roles) if length else 0
    spool, numbers = Spool(), list[int]()
    for number, line in enumerate(lines, 1):
        if not isinstance(line, str):
            raise Edge8Error("--tokenizer is for text, and this is not. Leave it out.")
        if text := unicodedata.normalize("NFC", line).replace("\xa0", " ").strip():
            first, *second = filter(None, map(str.strip, text.split("\t")))
            if second[1:]:
                raise Edge8Error(
                    f"line {number} has several tabs. Give a text, or a pair with one tab."
                )
            encoding = tokenizer.encode(first, *second)
            spool.append([np.array([encoding.ids, encoding.type_ids], np.int64)])
            numbers.append(number)

    def read(row: int) -> Feed:
        ids, types = spool[row][0]
        spare = (0, (length or len(ids)) - len(ids))
        arrays = {
            "ids": np.pad(ids, spare, constant_values=padding),
            "mask": np.pad(np.ones_like(ids), spare),
            "types": np.pad(types, spare),
            "positions": np.arange(length or len(ids)),
        }
        return {spec.name: arrays[role] for spec, role in zip(specs, roles, strict=True)}

    record = {"tokenizer": path.name, "max_tokens": longest} | (
        {"pad_id": padding} if length else {}
    )
    return Samples(
        range(len(spool)), read, lambda row: f"line {numbers[row]}", None, record, (path,)
    ), specs


def _read_definition(path: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    """tokenizer.json, and the tokenizer_config.json that may lie beside it."""
    if not path.is_file():
        raise Edge8Error(
            f"the tokenizer {path} does not exist, and edge8 downloads nothing. Save it with "
            "tokenizer.save_pretrained(FOLDER), and give that folder."
        )
    beside = path.with_name("tokenizer_config.json")
    try:
        config = json.loads(beside.read_bytes()) if beside.is_file() else {}
        return dict(json.loads(path.read_bytes())), dict(config)
    except (ValueError, TypeError) as fault:
        raise Edge8Error(f"{path} is not a tokenizer.json ({fault}). Save it again.") from fault


def _build(definition: dict[str, Any], longest: int, path: Path) -> Any:
    """Lengths are set in the definition, which every release of the library reads alike."""
    try:
        from tokenizers import Tokenizer
    except ImportError as fault:
        raise Edge8Error("text needs the tokenizers package: pip install 'edge8[text]'") from fault
    cut = {"direction": "Right", "max_length": longest, "strategy": "LongestFirst", "stride": 0}
    try:
        built = Tokenizer.from_str(json.dumps({**definition, "padding": None, "truncation": cut}))
        return built.compile() if hasattr(built, "compile") else built  # from release 1.0 on
    except Exception as fault:  # the library raises nothing narrower
        raise Edge8Error(f"{path} is not a tokenizer.json ({fault}). Save it again.") from fault


def _token_inputs(expected: Expected, options: DataOptions) -> tuple[TensorSpec, ...]:
    if isinstance(expected, Sequence):
        return tuple(expected)
    forward = signature(expected)
    required = forward.names[: max(forward.required, 1)]
    names = [name for name in forward.names if name in required or name in USUAL_INPUTS]
    names = names or list(USUAL_INPUTS[:2])
    shape = next(iter(named_shapes(options.shapes, names).values()), ("batch", "length"))
    return tuple(TensorSpec(name, shape, np.dtype("int64")) for name in names)


def _role(name: str) -> str:
    return next((role for pattern, role in ROLES.items() if re.search(pattern, name, re.I)), "ids")


def _pad_id(
    tokenizer: Any, definition: dict[str, Any], config: dict[str, Any], masked: bool
) -> int:
    if definition.get("padding"):
        return int(definition["padding"]["pad_id"])
    token = config.get("pad_token")
    for name in (token["content"] if isinstance(token, dict) else token, "[PAD]", "<pad>"):
        if name and (number := tokenizer.token_to_id(name)) is not None:
            return int(number)
    if not masked:
        raise Edge8Error(
            "the model takes a fixed length and no mask, and the tokenizer has no padding token. "
            "Set one, or give the tokens as an .npy file."
        )
    return 0
