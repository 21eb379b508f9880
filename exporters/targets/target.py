"""Targets as data: which ops run in which types, at what cost, under which constraints.

Costs are nanoseconds on one core, instructions on a Cortex-M, or cycles on an NPU. A target's file
has the usual values, from which a fit to measurements starts; `costs.py` reads the fitted ones.
Choices read these tables and never a clock, so they repeat.
"""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from enum import Enum, auto
from functools import cached_property
from importlib.util import find_spec
from typing import TYPE_CHECKING, Self

from edge8.exporters.errors import Edge8Error
from edge8.exporters.plan.formats import FLOAT, INT16, Kernel
from edge8.exporters.targets.costs import shipped_rates

if TYPE_CHECKING:
    import onnx_ir as ir

    from edge8.exporters.tflite.calls import FileOp


class Runtime(Enum):
    """What runs a target's file on this machine."""

    ORT = auto()
    QNN = auto()
    XNNPACK = auto()
    BUILTIN = auto()  # LiteRT's own kernels
    REFERENCE = auto()  # its plain and slow ones, against which Arm tests Vela
    MICRO = auto()


@dataclass(frozen=True)
class Extra:
    """An optional toolchain: its name for pip, its module, and what users call it."""

    name: str
    module: str
    title: str

    @property
    def installed(self) -> bool:
        return find_spec(self.module) is not None

    @property
    def command(self) -> str:
        return f'pip install "edge8[{self.name}]"'


@dataclass(frozen=True)
class Bundle:
    """How a runner that generates text takes a model: the suffix of its file, and its modules."""

    suffix: str
    modules: tuple[str, ...]


@dataclass(frozen=True)
class Ethos:
    """`system` and the memory modes are sections of Vela's Arm/vela.ini."""

    default_macs: int
    macs: tuple[int, ...]
    system: str
    default_mode: str
    memory_modes: tuple[str, ...]
    has_bool: bool = False


@dataclass(frozen=True)
class Cortex:
    """A Cortex-M's kernels: Helium's, or those for DSP instructions. Arm's compiler has its own."""

    helium: bool
    armclang: bool = False


@dataclass(frozen=True)
class Board:
    """What the user says of the device. None is the target's default, or no limit."""

    macs: int | None = None
    memory_mode: str | None = None
    max_ram: int | None = None
    cpu: str | None = None


@dataclass(frozen=True)
class KernelLimit:
    """A case that a TFLite kernel cannot run, and the name of a way around it."""

    detour: str
    reason: str
    applies: Callable[[FileOp], bool]


@dataclass(frozen=True)
class LayerCost:
    """The time for each multiply-add, input element, output element, weight and output row."""

    mac: float
    read: float = 0.0
    write: float = 0.0
    weight: float = 0.0
    row: float = 0.0


LayerCosts = Mapping[str, Mapping[Kernel, LayerCost]]
# Amounts by kind, such as "depthwise/int8/mac" or "narrow/Mul". A variant of a kind, as in
# "narrow/Mul: broadcast", costs the same unless it has been measured.
Work = Mapping[str, float]


def layer_kind(kind: str, kernel: Kernel, unit: str) -> str:
    """A float kernel takes as long with int8 weights, which are expanded as the file loads."""
    return f"{kind}/{replace(kernel, weights=None).name}/{unit}"


@dataclass(frozen=True, eq=False)
class Target:
    """A node is "narrow" in int8, or "wide": in float, or in int16 if `wide_bits` says so."""

    name: str
    description: str
    runtime: Runtime
    # By kind of layer: linear, pointwise, conv, depthwise, transposed, embedding.
    layers: LayerCosts
    # The time for each element, by op. Any op can be wide in float; "*" prices the unlisted.
    narrow: Mapping[str, float]
    wide: Mapping[str, float]
    # The time for each element, by integer form of activation (see `plan.forms`).
    narrow_forms: Mapping[str, float]
    wide_forms: Mapping[str, float] = field(default_factory=dict)
    # By activation, one that is all but the same and has a faster float kernel.
    approximations: Mapping[str, str] = field(default_factory=dict)
    # By op, the time for each element that its int8 kernel takes more if a float op feeds it.
    after_float: Mapping[str, float] = field(default_factory=dict)
    # By op, what its kernels of so many bits refuse or get wrong: the reason, or nothing.
    limits: Mapping[str, Callable[[ir.Node, int], str | None]] = field(default_factory=dict)
    # By TFLite operator, the cases that the writer must spell otherwise.
    kernel_limits: Mapping[str, tuple[KernelLimit, ...]] = field(default_factory=dict)
    conversion: float = 0.1
    call_time: float = 0.0  # what a run takes whatever the file
    node_time: float = 0.0  # and what each op takes whatever its size
    measured: Work | None = None  # the user's own costs, in place of the shipped ones
    wide_bits: int | None = None
    # Whether it is a small device, which has no float even at the boundary.
    integer_boundary: bool = False
    extra: Extra | None = None
    npu: Ethos | None = None
    bundle: Bundle | None = None
    # For 4-bit weights: linear layers have them in blocks, or all layers have fewer levels.
    blocks: bool = False
    fewer_levels: bool = False
    cores: Mapping[str, Cortex] = field(default_factory=dict)
    # On x86, ONNX Runtime finds its integer kernels only for unsigned activations.
    signed_activations: bool = False
    # The significant bits that the hardware keeps of a layer's requantisation factor, if few.
    multiplier_bits: int | None = None
    # Without VNNI, x86 adds pairs of uint8 × int8 products in 16 bits, which can saturate.
    saturating_pairs: bool = False
    # An NPU fetches weights while it computes, so a layer takes the longer of the two times.
    streams_weights: bool = False
    # By default a plan takes the time that it needs to reach this SQNR, and may take this many
    # times the fastest plan's time to do better.
    aim: float = 25.0
    spare_time: float = 1.1
    # Names from `plan.rewrites.finish`, and of the ops' forms in order of preference.
    rewrites: tuple[str, ...] = ()
    spellings: tuple[str, ...] = ()

    @property
    def suffix(self) -> str:
        return ".onnx" if self.runtime in (Runtime.ORT, Runtime.QNN) else ".tflite"

    @property
    def fixed_shapes(self) -> bool:
        return self.runtime != Runtime.ORT

    @property
    def signatures(self) -> bool:
        """Whether its runtime chooses between several in one file."""
        return self.runtime in (Runtime.XNNPACK, Runtime.BUILTIN)

    @property
    def wide_kernel(self) -> Kernel:
        return INT16 if self.wide_bits else FLOAT

    @cached_property
    def usual_rates(self) -> Work:
        tables = ("narrow", "wide", "narrow_forms", "wide_forms", "after_float")
        return {
            **{f"{table}/{op}": x for table in tables for op, x in getattr(self, table).items()},
            **{
                layer_kind(kind, kernel, unit): rate
                for kind, costs in self.layers.items()
                for kernel, cost in costs.items()
                for unit, rate in asdict(cost).items()
            },
            "conversion": self.conversion,
            "call": self.call_time,
            "node": self.node_time,
        }

    def usual_rate(self, kind: str) -> float:
        return self.usual_rates[kind.partition(":")[0]]

    def rate(self, kind: str) -> float:
        rates = self.measured or shipped_rates(self.name)
        return rates.get(kind, rates.get(kind.partition(":")[0], self.usual_rate(kind)))

    def time(self, work: Work) -> float:
        return sum(amount * self.rate(kind) for kind, amount in work.items())

    def on_core(self, cpu: str | None) -> Self:
        helium = cpu and self.cores and self.cores_named(cpu)[0].helium
        return replace(self, measured=shipped_rates(f"{self.name} with Helium")) if helium else self

    def with_weights_of(self, bits: int) -> Self:
        if bits == 8:
            return self
        if not (self.npu or any(kernel.dynamic for kernel in self.layers["linear"])):
            raise Edge8Error(
                f"{self.name} has no kernel for 4-bit weights. Leave --weight-bits out."
            )
        return replace(self, blocks=not self.npu, fewer_levels=bool(self.npu))

    def cores_named(self, cpu: str | None) -> list[Cortex]:
        """All of them, if none is named."""
        if cpu is None:
            return [*dict.fromkeys(self.cores.values())]
        if (name := "Cortex-" + cpu.upper().removeprefix("CORTEX").lstrip("-_ ")) not in self.cores:
            raise Edge8Error(f"--cpu is {cpu!r}. Choose from: {', '.join(self.cores)}.")
        return [self.cores[name]]

    def objection(self, node: ir.Node, bits: int | None) -> str | None:
        check = self.limits.get(node.op_type)
        return check(node, bits) if check and bits else None

    def broken_limit(self, call: FileOp) -> KernelLimit | None:
        limits = self.kernel_limits.get(call.op, ()) if call.outputs[0].scales else ()
        return next((limit for limit in limits if limit.applies(call)), None)

    def require(self) -> None:
        if self.extra and not self.extra.installed:
            raise Edge8Error(
                f"the target {self.name} needs {self.extra.title}, which is not installed. "
                f"Run: {self.extra.command}"
            )
