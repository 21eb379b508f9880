"""A file that the script is asked to measure. Runs on devices too."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Item:
    """A model file, the name to call it by, and an .npz of its inputs as it stores them."""

    label: str
    path: str
    inputs: str | None = None

    def inside(self, folder: Path) -> Item:
        return Item(self.label, str(folder / self.path), self.inputs and str(folder / self.inputs))
