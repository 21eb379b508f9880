"""The results as Markdown. `python -m benchmarks.tables` puts the kept ones into the docs."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.cases import NETWORKS, Network

ROOT = Path(__file__).parents[1]
KEPT = ROOT / "benchmarks" / "results.json"
PAGES = (ROOT / "README.md", ROOT / "docs" / "benchmarks.md")

# By case, its rows as `results.Row` has them.
Results = Mapping[str, Sequence[Mapping[str, Any]]]

COLUMNS = {
    "sqnr_db": ("SQNR, dB", ".1f"),
    "agreement": ("same answer, %", ".1f"),
    "kept": ("results kept, %", ".1f"),
    "kl": ("KL", ".4f"),
    "speedup": ("speed", ".2f"),
    "prefill": ("prefill", ".0f"),
    "decode": ("decode", ".0f"),
    "mb": ("MB", ".1f"),
    "cpu_s": ("CPU, s", ".0f"),
    "peak_gb": ("peak GB", ".1f"),
}
OURS = ("edge8-onnxruntime", "edge8-litert")


def table(headings: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def cell(case: str, row: Mapping[str, Any], key: str) -> str:
    """An embedding has no answer to agree on."""
    if key not in row["figures"] or (key, network_of(case).task) == ("agreement", "embed"):
        return ""
    return format(row["figures"][key], COLUMNS[key][1]).replace("-", "−")


def network_of(case: str) -> Network:
    return NETWORKS[case.partition("-")[0]]


def rows_table(suite: str, results: Results, shown: Callable[[str], bool] = bool) -> str:
    rows = [
        (case, row)
        for case, own in results.items()
        for row in own
        if network_of(case).suite == suite and shown(row["tool"])
    ]
    keys = [key for key in COLUMNS if any(key in row["figures"] for _, row in rows)]
    return table(
        ["model", "tool", *(COLUMNS[key][0] for key in keys)],
        (
            [
                case if number == 0 or rows[number - 1][0] != case else "",
                f"**{row['tool']}**" if row["tool"] in OURS else row["tool"],
                *(
                    ["failed", *[""] * (len(keys) - 1)]
                    if row["failure"]
                    else (cell(case, row, k) for k in keys)
                ),
            ]
            for number, (case, row) in enumerate(rows)
        ),
    )


def headline(results: Results) -> str:
    """A few models: the default's two files, and the most accurate file of any other tool."""

    def line(case: str, kept: str) -> list[str]:
        rows = [row for row in results[case] if kept in row["figures"]]
        ours = [row for row in rows if row["tool"] in OURS]
        others = (row for row in rows if not row["tool"].startswith("edge8"))
        best = max(others, key=lambda row: row["figures"].get("sqnr_db", row["figures"][kept]))
        pairs = (
            " / ".join(cell(case, row, key) for row in ours)
            for key in (kept, "speedup", "mb", "sqnr_db")
        )
        level = cell(case, best, "sqnr_db")
        rival = f"{cell(case, best, kept)}%" + f", {level} dB" * bool(level)
        return [case, *(pair.strip(" /") for pair in pairs), rival]

    chosen = dict.fromkeys(
        ("mobilenetv3", "efficientnet_b0", "vit_tiny", "distilbert"), "agreement"
    )
    chosen |= dict.fromkeys(("yolov8n", "ocr_reader"), "kept")
    headings = (
        "model",
        "decisions kept, %",
        "times float's speed",
        "MB",
        "SQNR, dB",
        "the other tool of least error",
    )
    return table(headings, (line(*item) for item in chosen.items()))


TABLES: dict[str, Callable[[Results], str]] = {
    "headline": headline,
    "networks": partial(rows_table, "networks", shown=lambda tool: "export" not in tool),
    "tasks": partial(rows_table, "tasks"),
    "generation": partial(rows_table, "generation"),
}


def markdown(results: Results) -> str:
    suites = dict.fromkeys(network_of(case).suite for case in results)
    return "".join(f"## {suite}\n\n{rows_table(suite, results)}\n\n" for suite in suites)


def filled(page: str) -> str:
    """The page, with a fresh table after each comment that names one."""
    results = json.loads(KEPT.read_bytes())["cases"]
    return re.sub(
        r"<!-- table: (\w+) -->\n\n(\|.*\n)*\n?",
        lambda found: f"<!-- table: {found[1]} -->\n\n{TABLES[found[1]](results)}\n\n",
        page,
    )


if __name__ == "__main__":
    for path in PAGES:
        path.write_text(filled(path.read_text("utf-8")), "utf-8")
