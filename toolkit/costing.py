"""`edge8.costs`: a table of costs, measured on the processor that will run the files."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from edge8.calibration.precision.fitting import fit_rates
from edge8.calibration.precision.specimens import SPECIMENS, specimen, varied_plans
from edge8.exporters.errors import Edge8Error
from edge8.exporters.progress import track, unannounced
from edge8.exporters.runtimes.session import Settings
from edge8.exporters.targets.catalogue import DEFAULT_TARGETS, find_targets, names_where
from edge8.exporters.targets.costs import CostTable, CostTables
from edge8.exporters.targets.target import Target, Work
from edge8.exporters.write import write_file
from edge8.output import PathLike, check_writable, staged
from edge8.reports.profiling.device import ScriptedDevice
from edge8.reports.profiling.devices import find_device
from edge8.reports.profiling.item import Item

# The time for the plans of one network on one target.
SECONDS = 1.5


def costs(
    targets: str | Sequence[str] = DEFAULT_TARGETS,
    *,
    on: str | None = None,
    python: str | None = None,
    out: PathLike | None = None,
) -> CostTables:
    """Time the usual kernels here, or `on` "ssh://HOST", and fit each target's table.

    `out` is the file to write, for `quantize(costs=...)`.
    """
    chosen, device = find_targets(targets), find_device(on, python)
    if fixed := [target.name for target in chosen if target.wide_bits]:
        raise Edge8Error(
            f"{fixed[0]} cannot be timed in this way. Choose from: "
            f"{names_where(lambda target: not target.wide_bits)}."
        )
    if not isinstance(device, ScriptedDevice):
        raise Edge8Error("costs needs Python on the device. Give --on ssh://HOST.")
    if out is not None:
        check_writable(out)
    device.check()
    works: dict[Target, list[Work]] = {target: [] for target in chosen}
    with TemporaryDirectory(prefix="edge8-") as folder, torch.inference_mode(False):
        items = list[Item]()
        for build, shape in track(SPECIMENS.items(), "Writing kernels", len(SPECIMENS)):
            with unannounced():
                pipeline = specimen(build, shape)
                for target in chosen:
                    for work, plan in varied_plans(pipeline, target):
                        write_file(plan, path := Path(folder, f"{len(items)}{target.suffix}"))
                        items.append(Item(target.name, str(path)))
                        works[target].append(work)
        settings = Settings(seconds=SECONDS * len(SPECIMENS) * len(chosen))
        (found,) = (device.ask("times", items, settings) for _ in track([None], "Timing", 1))
    tables = {}
    for target in chosen:
        own = [i for i, item in enumerate(items) if item.label == target.name]
        rates, error = fit_rates(target, works[target], [1e6 * found["ms"][i] for i in own])
        tables[target.name] = CostTable(found["processor"], found["runtimes"][own[0]], error, rates)
    if out is not None:
        with staged(Path(out).parent) as stage:
            (stage / Path(out).name).write_text(CostTables(tables).to_json(), "utf-8")
    return CostTables(tables)
