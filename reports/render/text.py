"""The report as text: a table for the terminal, and Markdown for a pull request."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise

from edge8.reports.record import FileReport, Results
from edge8.reports.render import summary
from edge8.reports.render.terminal import aligned, printable

FILES_ACROSS = 2


def escaped(text: str) -> str:
    text = re.sub(r"[\\`*_\[\]|~#@$!&=]", r"\\\g<0>", printable(text))
    return text.replace("<", "&lt;").replace(">", "&gt;")


def fenced(code: str) -> str:
    fence = "`" * max(len(run) + 1 for run in ["``", *re.findall("`+", code)])
    return f"{fence}\n{printable(code)}\n{fence}"


def table(report: Results, chosen: slice) -> list[list[str]]:
    """A column a file, and a row for each figure that one of them has."""
    files = report.files[chosen]
    columns = [
        {
            f.label: f.value + f" ({f.detail})" * bool(f.detail)
            for f in summary.figures(report, file)
        }
        for file in files
    ]
    labels: list[str] = []
    for column in columns:  # a row that earlier files lack follows the one before it
        for before, label in pairwise(["", *column]):
            if label not in labels:
                labels.insert(labels.index(before) + 1 if before else 0, label)
    return [
        ["", *summary.titles(report)[chosen]],
        ["verdict", *(file.verdict if file.ok else file.verdict.upper() for file in files)],
        *([label, *(column.get(label, "-") for column in columns)] for label in labels),
    ]


def remarks(file: FileReport) -> Iterator[str]:
    yield from summary.problems(file)
    if file.not_int8:
        kinds = Counter(f"{layer.op} in {layer.kernel}" for layer in file.not_int8).most_common()
        listed = ", ".join(f"{number} {kind}" for kind, number in kinds[:4])
        yield f"Not in int8: {listed}{', and more' * (len(kinds) > 4)}."
    yield from summary.about_swaps(file)
    yield from file.caveats
    for said in file.generation.continuations[:1] if file.generation else ():
        yield f"{said.prompt} Float: {said.reference!r}. This file: {said.file!r}."


def terminal(report: Results) -> str:
    lines = [printable(f"{report.context.model}: {summary.headline(report)}."), ""]
    for start in range(0, len(report.files), FILES_ACROSS):
        lines += [*aligned(table(report, slice(start, start + FILES_ACROSS))), ""]
    for title, file in zip(summary.titles(report), report.files, strict=True):
        said = [line for remark in remarks(file) for line in remark.splitlines()]
        if finding := summary.culprit(file):
            said += [summary.blame(finding), *[f"  {finding.remedy}"] * bool(finding.remedy)]
        if said:
            lines += [printable(f"{title}:"), *(f"  {printable(line)}" for line in said), ""]
    return "\n".join([*lines, summary.basis(report)])


def markdown(report: Results) -> str:
    header, *rows = (f"| {' | '.join(map(escaped, row))} |" for row in table(report, slice(None)))
    blocks = [
        f"### {escaped(f'{report.context.model}: {summary.headline(report)}')}",
        "\n".join([header, "| --- " * (len(report.files) + 1) + "|", *rows]),
    ]
    for title, file in zip(summary.titles(report), report.files, strict=True):
        if said := [f"- {escaped(remark)}" for remark in remarks(file)]:
            blocks += [f"#### {escaped(title)}", "\n".join(said)]
        if finding := summary.culprit(file):
            blocks += [escaped(summary.blame(finding))]
            blocks += [fenced(finding.remedy)] * bool(finding.remedy)
    blocks.append(escaped(f"{summary.basis(report)} Timed on {report.context.processor}."))
    if report.context.command:
        blocks.append(fenced(report.context.command))
    return "\n\n".join(blocks) + "\n"
