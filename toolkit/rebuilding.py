"""`edge8.write`: a file from its saved plan, with no data and no calibration."""

from pathlib import Path

from edge8.exporters.errors import Edge8Error
from edge8.exporters.plan.saving import SUFFIX, TENSORS_SUFFIX, load_plan
from edge8.exporters.write import deploy
from edge8.output import PathLike, staged


def write(plan: PathLike, out: PathLike) -> Path:
    """Write the file that `quantize` wrote, and what went beside it, into the folder `out`.

    `plan` is a NAME.plan.json, with its NAME.plan.safetensors beside it. Returns the file's path.
    """
    path = Path(plan)
    if not path.is_file():
        raise Edge8Error(f"{path}: there is no such file. Give a NAME{SUFFIX} from --save-plan.")
    loaded, inputs = load_plan(path), (path, path.with_suffix(TENSORS_SUFFIX))
    assert loaded.target
    loaded.target.require()
    name = path.stem.removesuffix(".plan") + loaded.target.suffix
    with staged(out, inputs) as stage:
        deploy(loaded, stage / name)
    return Path(out, name)
