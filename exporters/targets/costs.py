"""Measured cost tables: the file that `edge8 costs` writes, and the one that is shipped."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from edge8.exporters.errors import blamed_on

Rates = Mapping[str, Annotated[float, msgspec.Meta(ge=0, le=1e12)]]


@dataclass(frozen=True)
class CostTable:
    """The time for each unit of work, by kind. `error` is the fit's typical miss, in percent."""

    machine: str
    runtime: str
    error: float
    rates: Rates


@dataclass(frozen=True)
class CostTables:
    """Tables by target."""

    tables: Mapping[str, CostTable]
    format: Literal["edge8 costs 1"] = "edge8 costs 1"

    def __str__(self) -> str:
        return "\n".join(
            f"{name}: {len(table.rates)} costs fit {table.runtime} on {table.machine} to about "
            f"{table.error:.1f}%."
            for name, table in self.tables.items()
        )

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=1) + "\n"

    @staticmethod
    def load(path: Path) -> CostTables:
        with blamed_on(path, "it is not a table of costs", "Make one with edge8 costs."):
            return msgspec.convert(json.loads(path.read_bytes()), CostTables)


@cache
def shipped_rates(name: str) -> Rates:
    tables = (
        CostTables.load(Path(str(file))).tables
        for file in (files(__package__) / "assets").iterdir()
    )
    return next((found[name].rates for found in tables if name in found), {})
