"""The budget flags, which `quantize` and `compare` share."""

import re
from typing import TYPE_CHECKING, Annotated

import typer

from edge8.exporters.errors import Edge8Error

if TYPE_CHECKING:
    from edge8.reports.metrics.budget import Budget

MinSqnr = Annotated[
    float | None, typer.Option(metavar="DB", help="Budget: the least SQNR of any output or part.")
]
MinAgreement = Annotated[
    float | None,
    typer.Option(metavar="PERCENT", help="Budget: the least of the task's figure against float."),
]
MaxDrop = Annotated[
    float | None, typer.Option(metavar="POINTS", help="Budget: the most to lose against labels.")
]
MaxRam = Annotated[
    str | None, typer.Option(metavar="SIZE", help="Budget: the most RAM, such as 256KiB.")
]
MaxFlash = Annotated[
    str | None, typer.Option(metavar="SIZE", help="Budget: the most flash, such as 2MiB.")
]


def read_budget(
    min_sqnr: float | None,
    min_agreement: float | None,
    max_drop: float | None,
    max_ram: str | None,
    max_flash: str | None,
) -> Budget:
    from edge8.reports.metrics.budget import Budget

    ram, flash = read_size("--max-ram", max_ram), read_size("--max-flash", max_flash)
    try:
        return Budget(min_sqnr, min_agreement, max_drop, ram, flash)
    except Edge8Error as fault:
        raise typer.BadParameter(str(fault)) from fault


def read_size(flag: str, text: str | None) -> int | None:
    """As in GNU tools: kB is 1,000 bytes, and K or KiB is 1,024."""
    if text is None:
        return None
    found = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmg])(i?b)?|b)?", text.strip().lower())
    if not found:
        message = f"{text!r} is not a size. Give bytes, or a unit as in 256KiB or 1.5MB"
        raise typer.BadParameter(message, param_hint=flag)
    number, prefix, suffix = found.groups()
    return int(float(number) * (1000 if suffix == "b" else 1024) ** " kmg".index(prefix or " "))
