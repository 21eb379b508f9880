"""package.module:factory as a source, with its weights loaded strictly and safely."""

import importlib
import operator
import pickle
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from edge8.exporters.errors import Edge8Error, blamed_on
from edge8.exporters.sources.module import open_module, unwrapped
from edge8.exporters.sources.source import Source

State = dict[str, torch.Tensor]

# What DataParallel, torch.compile and Lightning put before every key.
WRAPPER = re.compile(r"(module|_orig_mod|model)\.")


def open_factory(reference: str, weights: Path | None) -> Source:
    where, _, attribute = reference.rpartition(":")
    if weights and not weights.is_file():
        raise Edge8Error(f"the weights file {weights} does not exist. Check the path.")
    folder, package = Path.cwd(), where
    if where.endswith(".py"):
        folder, package = Path(where).absolute().parent, Path(where).stem
    with _importing_from(folder):
        remedy = "Run edge8 from the folder that holds the package, or install it."
        with blamed_on(reference, f"{package} cannot be imported", remedy):
            code = importlib.import_module(package)
        remedy = "Name a function or class that builds the model without arguments."
        with blamed_on(reference, "the model cannot be built", remedy):
            factory = operator.attrgetter(attribute)(code)
            module = factory if isinstance(factory, torch.nn.Module) else factory()
    if not isinstance(module, torch.nn.Module):
        kind = type(module).__name__
        raise Edge8Error(f"{reference} returns a {kind}. Make it return a torch.nn.Module.")
    if weights:
        damaged = "it is truncated, damaged, or not a state dict or safetensors file"
        with blamed_on(weights, damaged, "Copy it again, or save model.state_dict()."):
            _load_weights(unwrapped(module), _read(weights))
    files = tuple(Path(file) for file in (code.__file__, weights) if file)
    return open_module(module, reference, files)


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    """An installed command, unlike `python`, does not look in the current folder."""
    sys.path.insert(0, str(folder))
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path.remove(str(folder))


def _read(path: Path) -> Any:
    if path.suffix.lower() == ".safetensors":
        from safetensors.torch import load_file

        return load_file(path)
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as fault:
        found = re.search(r"GLOBAL (\S+)", str(fault))
        raise Edge8Error(
            f"it holds {found[1] if found else 'something other than tensors'}, and unpickling "
            "that could run code. Save only model.state_dict(), or use safetensors."
        ) from fault


def _load_weights(module: torch.nn.Module, checkpoint: Any) -> None:
    wanted = module.state_dict(keep_vars=True)
    states = {key: _without_wrappers(state, wanted) for key, state in _states(checkpoint).items()}
    if not states:
        raise Edge8Error("it holds no state dict. Save model.state_dict().")
    faults = {key: _mismatch(state, wanted) for key, state in states.items()}
    fitting = [key for key, fault in faults.items() if not fault]
    if not fitting:
        closest = max(states, key=lambda key: len(states[key].keys() & wanted.keys()))
        raise Edge8Error(
            f"it does not fit the model: {faults[closest]}. Give the weights of this very model."
        )
    if len(fitting) > 1:
        raise Edge8Error(
            f"it holds several sets of weights ({', '.join(fitting)}). Save the one you mean alone."
        )
    module.load_state_dict(states[fitting[0]], strict=False)  # `_mismatch` was the strict check


def _states(checkpoint: Any) -> dict[str, State]:
    """The file itself, or the state dicts in a training checkpoint."""
    parts = {"": checkpoint, **checkpoint} if isinstance(checkpoint, Mapping) else {}
    return {
        str(key): dict(part)
        for key, part in parts.items()
        if isinstance(part, Mapping) and part and all(map(torch.is_tensor, part.values()))
    }


def _without_wrappers(state: State, wanted: State) -> State:
    while not state.keys() & wanted.keys() and all(WRAPPER.match(str(key)) for key in state):
        state = {key.partition(".")[2]: tensor for key, tensor in state.items()}
    return state


def _mismatch(state: State, wanted: State) -> str:
    # safetensors stores tied weights once, and old files have no batch counters.
    given = {id(wanted[key]) for key in state if key in wanted}
    faults = {
        "missing": [
            key
            for key, tensor in wanted.items()
            if id(tensor) not in given and not key.endswith("num_batches_tracked")
        ],
        "unexpected": [key for key in state if key not in wanted],
        "of another shape": [
            f"{key} {list(tensor.shape)} for {list(wanted[key].shape)}"
            for key, tensor in state.items()
            if key in wanted
            and not torch.nn.parameter.is_lazy(wanted[key])
            and tensor.shape != wanted[key].shape
        ],
    }
    return "; ".join(
        f"{len(keys)} {kind} ({', '.join(map(str, keys[:3]))}{', ...' if keys[3:] else ''})"
        for kind, keys in faults.items()
        if keys
    )
