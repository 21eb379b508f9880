"""A .tflite file on LiteRT or tflite-runtime. Runs on devices too.

Every use of LiteRT's private interfaces is here. `pyproject.toml` caps its version.
"""

from __future__ import annotations

import re
import statistics
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from edge8.exporters.errors import Edge8Error
from edge8.exporters.runtimes.litert_profiler import library_path, profile_kernels
from edge8.exporters.runtimes.one_op import only_op
from edge8.exporters.runtimes.placement import PlacedOp, kernel_of
from edge8.exporters.runtimes.quiet import quiet
from edge8.exporters.runtimes.session import KernelTime, Session, Settings, milliseconds, repeat

LONGEST_TABLE = 8
TABLE_OPS = {
    "ABS", "ADD", "COS", "DIV", "ELU", "EXP", "GELU", "HARD_SWISH", "LEAKY_RELU", "LOG", "LOGISTIC",
    "MAXIMUM", "MINIMUM", "MUL", "NEG", "RELU", "RELU6", "SIN", "SQRT", "SUB", "TANH",
}  # fmt: skip


LAYERS = {"CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "BATCH_MATMUL"}
LAYER_KERNEL = re.compile("Convolution|Deconvolution|Fully Connected|Batch Matrix")
MAIN = "serving_default"
PACKAGES = {"ai_edge_litert": "LiteRT", "tflite_runtime": "tflite-runtime"}


class LiteSession(Session):
    """`model` is a path or a file's bytes. XNNPACK takes what an external delegate leaves."""

    def __init__(
        self,
        model: str | bytes,
        settings: Settings,
        xnnpack: bool = True,
        keep_tensors: bool = False,
        reference: bool = False,
    ) -> None:
        api, self._model, self._settings = self.api(), model, settings
        self._content = Path(model).read_bytes() if isinstance(model, str) else model
        self._package = import_module(api.__package__)
        self.runtime = f"{PACKAGES[api.__package__]} {self._package.__version__}"
        self.runtime += "" if xnnpack else f" ({'reference' if reference else 'builtin'} kernels)"
        self.emulated = reference
        self.accelerator = settings.delegate and Path(settings.delegate).name
        resolvers = api.OpResolverType
        resolver = resolvers.AUTO if xnnpack else resolvers.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        resolver = resolvers.BUILTIN_REF if reference else resolver
        with quiet(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self.interpreter = api.Interpreter(
                model_content=self._content,
                num_threads=settings.threads,
                experimental_delegates=self._delegates(),
                experimental_op_resolver_type=resolver,
                experimental_preserve_all_tensors=keep_tensors,
            )
            # XNNPACK comes in on allocation, so the nodes so far are the file's and the delegate's.
            self._nodes_before_xnnpack = self.interpreter._interpreter.NumNodes()
            self.interpreter.allocate_tensors()
        self._runners: dict[str, Any] = {}
        details = self.interpreter.get_input_details()
        self.input_indices = [detail["index"] for detail in details]
        self.inputs = [
            ([int(n) if n >= 0 else None for n in d["shape_signature"]], d["dtype"])
            for d in details
        ]
        self._shapes = [tuple(detail["shape"]) for detail in details]
        self._results = [detail["index"] for detail in self.interpreter.get_output_details()]

    @staticmethod
    def api() -> Any:
        for package in filter(find_spec, PACKAGES):
            return import_module(f"{package}.interpreter")
        raise Edge8Error("No TFLite runtime is installed. Run: pip install ai-edge-litert")

    def _delegates(self) -> list[Any]:
        library = self._settings.delegate
        try:
            return [self.api().load_delegate(library, self._settings.options)] if library else []
        except (OSError, ValueError, AttributeError) as fault:
            raise Edge8Error(
                f"the delegate {library} does not load ({str(fault).strip().splitlines()[-1]}). "
                "Check its path on the machine that runs the file, and the accelerator's driver."
            ) from None

    def nodes(self) -> list[dict[str, Any]]:
        """The file's ops, and then a node for each part that a delegate took."""
        return list(self.interpreter._get_ops_details())

    def bind(self, arrays: Sequence[Any]) -> Callable[[], list[Any]]:
        shapes, self._arrays = [array.shape for array in arrays], arrays
        feeds = [(index, arrays[i]) for i, index in enumerate(self.input_indices)]
        interpreter, results = self.interpreter, self._results
        # Once it has made a signature's runner, the interpreter refuses to run by itself.
        if (self._runners or shapes != self._shapes) and (other := self._signature_for(arrays)):
            return other

        def run() -> list[Any]:
            if shapes != self._shapes:
                self._shapes = []  # unknown, should the resizing fail
                for index, array in feeds:
                    interpreter.resize_tensor_input(index, array.shape)
                with quiet():
                    interpreter.allocate_tensors()
                self._shapes = shapes
            for index, array in feeds:
                interpreter.set_tensor(index, array)
            interpreter.invoke()
            return [interpreter.get_tensor(index) for index in results]

        return run

    def _signature_for(self, arrays: Sequence[Any]) -> Callable[[], list[Any]] | None:
        """Further signatures have the first one's names, at other lengths."""
        signatures = self.interpreter._get_full_signature_list()
        if len(signatures) > 1 and (first := signatures.get(MAIN)):
            feed = {
                name: arrays[self.input_indices.index(i)] for name, i in first["inputs"].items()
            }
            names = sorted(
                first["outputs"], key=lambda name: self._results.index(first["outputs"][name])
            )
            for key in signatures:
                if key not in self._runners:
                    self._runners[key] = self.interpreter.get_signature_runner(key)
                details = self._runners[key].get_input_details()
                if {n: tuple(d["shape"]) for n, d in details.items()} == {
                    n: x.shape for n, x in feed.items()
                }:
                    return partial(_results_of, self._runners[key], feed, names)
        return None

    def delegated(self) -> list[int]:
        """The ops that the delegate took, in the order that it runs them.

        With an external delegate, those that XNNPACK took afterwards do not count.
        """
        nodes = self.nodes()
        ops = [node for node in nodes if node["op_name"] != "DELEGATE"]
        producers = {tensor: op for op in ops for tensor in op["outputs"]}
        taken: list[int] = []
        for partition in nodes[len(ops) : self._nodes_before_xnnpack if self.accelerator else None]:
            # A delegate's node lists only its boundary: its ops are those that lie between.
            seen, pending, inside = set(partition["inputs"]), list(partition["outputs"]), set()
            while pending:
                tensor = pending.pop()
                if tensor not in seen and tensor in producers:
                    seen.add(tensor)
                    inside.add(producers[tensor]["index"])
                    pending.extend(producers[tensor]["inputs"])
            taken += sorted(inside)
        return taken

    def placement(self) -> list[PlacedOp]:
        tensors = {detail["index"]: detail for detail in self.interpreter.get_tensor_details()}
        delegated = set(self.delegated())

        def types(indices: Sequence[int]) -> list[str]:
            return [np.dtype(tensors[i]["dtype"]).name for i in indices if i in tensors]

        ops = [op for op in self.nodes() if op["op_name"] != "DELEGATE"]
        tabled = _tabled(ops, delegated)
        return [
            PlacedOp(
                next((tensors[i]["name"] for i in op["outputs"] if i in tensors), op["op_name"]),
                op["op_name"],
                "integer"
                if op["index"] in tabled
                else kernel_of(op["op_name"], types(op["inputs"]), types(op["outputs"])),
                op["index"] in delegated,
            )
            for op in ops
        ]

    def kernel_times(self, seconds: float) -> list[KernelTime]:
        library = library_path(self._package)
        if self.accelerator or not library or not isinstance(self._model, str):
            return []
        order, signatures = self.input_indices, self.interpreter._get_full_signature_list().values()
        wanted = [index for s in list(signatures)[:1] for index in s["inputs"].values()] or order
        arrays = [self._arrays[order.index(index)] for index in wanted]
        kernels = profile_kernels(library, self._model, arrays, self._settings.threads, seconds)
        ops = self.placement()
        # XNNPACK names no layer, but runs one kernel for each, in order.
        layers = [ops[i] for i in self.delegated() if ops[i].op in LAYERS]
        if len(layers) != sum(bool(LAYER_KERNEL.search(tag)) for tag, _, _ in kernels):
            layers = []
        times = []
        for tag, node, ms in kernels:
            if node is not None and node < len(ops):
                times.append(KernelTime(ops[node].name, ops[node].op, ms, False))
            elif layers and LAYER_KERNEL.search(tag):
                layer = layers.pop(0)
                times.append(KernelTime(layer.name, layer.op, ms, True))
            else:
                times.append(KernelTime("", tag, ms, True))
        return times

    def lone_times(self, seconds: float) -> list[KernelTime]:
        """Time each op on the CPU as a model of its own, on the values that really reach it."""
        whole = LiteSession(self._content, Settings(), xnnpack=False, keep_tensors=True)
        whole.bind(self._arrays)()
        ops, nodes, live = whole.placement(), whole.nodes(), set(whole.input_indices)
        elsewhere = set(self.delegated()) if self.accelerator else set()
        times = []
        for index, node in enumerate(nodes):
            inputs = [int(tensor) for tensor in dict.fromkeys(node["inputs"]) if tensor in live]
            live.update(node["outputs"])
            if index in elsewhere or not inputs:
                continue
            model = only_op(self._content, index, inputs, node["outputs"].tolist())
            alone = LiteSession(model, Settings(self._settings.threads))
            alone.bind([whole.interpreter.get_tensor(tensor) for tensor in inputs])()
            timed = partial(milliseconds, alone.interpreter.invoke)
            ms = statistics.median(repeat(timed, seconds / len(nodes)))
            delegated = bool(alone.delegated()) and not self.accelerator
            times.append(KernelTime(ops[index].name, ops[index].op, ms, delegated))
        return times


def _results_of(runner: Any, feed: dict[str, Any], names: Sequence[str]) -> list[Any]:
    results = runner(**feed)
    return [results[name] for name in names]


def _tabled(ops: Sequence[Any], delegated: set[int]) -> set[int]:
    """The float ops that XNNPACK turns into an int8 table: a short chain between conversions."""
    readers: dict[int, list[Any]] = {}
    for op in ops:
        for tensor in op["inputs"]:
            readers.setdefault(tensor, []).append(op)
    computed = {tensor for op in ops for tensor in op["outputs"]}
    found: set[int] = set()
    for op in (op for op in ops if op["op_name"] == "DEQUANTIZE" and op["index"] in delegated):
        chain: list[int] = []
        while len(chain) <= LONGEST_TABLE and len(after := readers.get(op["outputs"][0], [])) == 1:
            (op,) = after
            if op["index"] not in delegated or len(computed.intersection(op["inputs"])) > 1:
                break
            if op["op_name"] == "QUANTIZE":
                found.update(chain)
            if op["op_name"] not in TABLE_OPS:
                break
            chain.append(op["index"])
    return found
