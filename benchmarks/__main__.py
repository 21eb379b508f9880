"""Run edge8 beside other int8 tools. Whatever the work folder already holds is kept."""

import argparse
import json
import logging
import os
import platform
import subprocess
import sys
from dataclasses import asdict
from fnmatch import fnmatchcase
from importlib.metadata import version
from pathlib import Path

from benchmarks.cases import NETWORKS, Case
from benchmarks.costs import forget, make
from benchmarks.environments import variables
from benchmarks.results import Row, collect
from benchmarks.tables import markdown, network_of
from benchmarks.tools import TOOLS, Tool

log = logging.getLogger(__name__)


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def matching(pattern: str) -> list[Tool]:
    if tools := [tool for tool in TOOLS if fnmatchcase(tool.name, pattern)]:
        return tools
    names = ", ".join(tool.name for tool in TOOLS)
    raise argparse.ArgumentTypeError(f"{pattern!r} matches none of {names}")


def command_line() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("work", type=Path, help="folder for cases, environments, files and results")
    add(
        "--data",
        type=Path,
        help="folder with images/, sst2/ and wikitext2/, to build missing cases from",
    )
    add("--models", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    add(
        "--tools",
        nargs="*",
        type=matching,
        default=[TOOLS],
        help="names or patterns of the tools to run; with none, only score and time what is there",
    )
    add("--redo", action="store_true", help="run the chosen tools again, even where they finished")
    add(
        "--unscored",
        action="store_true",
        help="only make the files, to time them when all is quiet",
    )
    add("--batch", type=positive, default=1, help="batch size at which the cases are exported")
    add("--threads", type=positive, default=1, help="threads on which the files are timed")
    return parser


def write(case: Case, rows: list[Row], threads: int, stem: Path) -> None:
    """The results of other cases stay."""
    conditions = {
        "threads": str(threads),
        "machine": f"{platform.machine()}, {os.cpu_count()} cores",
        **{runtime: version(runtime) for runtime in ("onnxruntime", "ai-edge-litert")},
    }
    path = stem.with_suffix(".json")
    cases = json.loads(path.read_bytes())["cases"] if path.exists() else {}
    cases[case.name] = [*map(asdict, rows)]
    cases = dict(
        sorted(cases.items(), key=lambda item: [*NETWORKS.values()].index(network_of(item[0])))
    )
    path.write_text(
        json.dumps({"conditions": conditions, "cases": cases}, indent=1) + "\n", "utf-8"
    )
    stem.with_suffix(".md").write_text(markdown(cases), "utf-8")


def main() -> None:
    parser = command_line()
    given = parser.parse_args()
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    work = given.work.resolve()
    cases = [Case(work, model, given.batch) for model in given.models]
    tools = [tool for tool in TOOLS if any(tool in chosen for chosen in given.tools)]

    for case in cases:
        if case.float_file.exists():
            continue
        if not (given.data and given.data.is_dir()):
            parser.error(f"{case.name} is not built yet: give --data, a folder of samples")
        log.info("%s: building the case", case.name)
        build = [sys.executable, "-m", "benchmarks.build_case", *case.arguments(), given.data]
        if subprocess.run(build, env=variables()).returncode:
            parser.exit(1, f"{case.name} could not be built; the cause is above\n")

    stem = work / f"results-batch{given.batch}-threads{given.threads}"
    for case in cases:
        suited = [tool for tool in tools if tool.suits(case)]
        for tool in suited if given.redo else ():
            forget(tool, case)
        for tool in suited:
            make(tool, case)
        if not given.unscored:
            write(case, collect(case, given.threads), given.threads, stem)
    log.info("the results are in %s.md and .json", stem)


if __name__ == "__main__":
    main()
