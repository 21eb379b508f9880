"""Text for a language model, in windows of tokens."""

import os
import unicodedata
from pathlib import Path
from typing import Any

import numpy as np

from edge8.calibration.data.sheets import read_lines
from edge8.exporters.boundary import Array
from edge8.exporters.errors import Edge8Error, blamed_on
from edge8.exporters.sources.language import Vocabulary

# More than this many characters for a token are seldom needed.
CHARACTERS_OF_A_TOKEN = 24


def read_windows(data: Any, vocabulary: Vocabulary, length: int, count: int) -> Array:
    """Up to `count` windows, evenly through a text file or some strings."""
    if isinstance(data, str | os.PathLike):
        if not (path := Path(data)).is_file() or path.suffix.lower() in (".npy", ".npz"):
            raise Edge8Error(
                f"the data {path} is not a text file. A language model calibrates on text."
            )
        with blamed_on(path):
            lines = [line.rstrip("\r\n") for line in read_lines(path)]
    else:
        lines = [*data]
    if not all(isinstance(line, str) for line in lines):
        raise Edge8Error("a language model calibrates on text. Give a file, or strings.")
    text, span = unicodedata.normalize("NFC", "\n".join(lines)), CHARACTERS_OF_A_TOKEN * length
    if len(text) > span * count:  # only what is needed is tokenised
        starts = np.linspace(0, len(text) - span, count).astype(int)
        text = "\n".join(text[start : start + span] for start in starts)
    tokens = vocabulary.encode(text)
    if len(tokens) < 2 * length:
        raise Edge8Error(
            f"the text has {len(tokens)} tokens, and needs {2 * length}. Give more of it."
        )
    whole = tokens[: len(tokens) // length * length].reshape(-1, length)
    windows = whole[np.unique(np.linspace(0, len(whole) - 1, count).astype(int))]
    return (
        windows if vocabulary.start is None else np.insert(windows[:, :-1], 0, vocabulary.start, 1)
    )


def as_chats(windows: Array, vocabulary: Vocabulary) -> Array:
    """Every fourth becomes a question and its answer, so that the template's tokens are met."""
    windows, length = windows.copy(), windows.shape[1]
    for window in windows[3::4] if vocabulary.template else ():
        question = vocabulary.prompt(vocabulary.tokenizer.decode(window[1 : length // 8]))
        window[:] = np.append(question, window[length // 8 :])[:length]
    return windows
