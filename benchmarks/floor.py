"""How near files are to their floor: `python -m benchmarks.floor FILE...`.

The floor is the time in convolutions and matrix products alone. Each row has the file's time and
its floor in ms, their ratio, and the ops that take most of the rest.
"""

import sys
from collections import Counter

import edge8
from edge8.reports.metrics.speed import MATRIX, by_type, family

LISTED = 4


def row(file: str) -> str:
    [found] = edge8.profile(file, seconds=2).files
    rest: Counter[str] = Counter()
    for op in by_type(found.ops, found.placement, found.latency):
        if family(op) != MATRIX:
            rest.update({op.op: op.ms})
    whole = found.latency.p50
    floor = whole - rest.total()
    others = ", ".join(f"{op} {ms:.2f}" for op, ms in rest.most_common(LISTED))
    return f"| {file} | {whole:.2f} | {floor:.2f} | {whole / floor:.2f} | {others} |"


if __name__ == "__main__":
    for name in sys.argv[1:]:
        print(row(name), flush=True)
