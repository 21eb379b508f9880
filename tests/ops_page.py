"""Generates the table of docs/ops.md from the writers' tables. Run it to bring that up to date."""

from pathlib import Path

from node_cases import CLAIMED, outcomes

from edge8.exporters.ops.entry import Trait
from edge8.exporters.ops.table import OPS, UNKNOWN
from edge8.exporters.targets.catalogue import TARGETS

PAGE = Path(__file__).parents[1] / "docs" / "ops.md"
MARK = "<!-- The rest is generated: python tests/ops_page.py -->\n"

# The kind of layer, in a target's tables, that an op becomes when its weights are constant.
LAYERS = {
    **dict.fromkeys(("Einsum", "Gemm", "MatMul"), "linear"),
    **dict.fromkeys(("GRU", "LSTM", "RNN"), "recurrent"),
    "Conv": "conv",
    "ConvTranspose": "transposed",
}
# What the canonical graph calls an op.
BECOMES = {"BatchNormalization": "Mul", "Dropout": "Identity", "RMSNormalization": "RMSNorm"}


def precision(op, target):
    op = BECOMES.get(op, op)
    if op in LAYERS:
        kernels = {kernel.name for kernel in target.layers.get(LAYERS[op], ())}
        found = [name for name in ("int8", "dynamic int8") if name in kernels]
        found += ["int8 weights"] * ("float, int8 weights" in kernels)
        if found:
            return found[0]
    if op in target.narrow:
        return "int8"
    if target.wide_bits and op in target.wide:
        return "int16"
    if Trait.ELEMENTWISE in OPS.get(op, UNKNOWN).traits:
        return "activation"
    return "no" if target.wide_bits else "float"


def render():
    columns = {}
    for target in TARGETS.values():
        columns.setdefault(tuple(precision(op, target) for op in CLAIMED), []).append(target.name)
    counts = [(outcomes(op).count(None), len(outcomes(op))) for op in CLAIMED]
    matched, total = map(sum, zip(*counts, strict=True))
    rows = [
        ["op", "cases that match", *(", ".join(names) for names in columns.values())],
        ["---"] * (2 + len(columns)),
        *zip(CLAIMED, (f"{good} of {count}" for good, count in counts), *columns, strict=True),
    ]
    table = "".join(f"| {' | '.join(row)} |\n" for row in rows)
    summary = (
        f"The TFLite writer takes {len(CLAIMED)} ops. Of their {total} node tests, {matched} "
        f"match and {total - matched} are refused with a reason. None is wrong."
    )
    return f"{PAGE.read_text('utf-8').partition(MARK)[0]}{MARK}\n{summary}\n\n{table}"


if __name__ == "__main__":
    PAGE.write_text(render(), "utf-8")
