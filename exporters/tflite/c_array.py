"""Write a .tflite file as C source, with all that firmware needs to run it on TFLite Micro."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from edge8.exporters.boundary import Metadata
from edge8.exporters.errors import Edge8Error, blamed_on
from edge8.exporters.runtimes.slots import Slot, as_recorded
from edge8.exporters.targets.micro import MICRO_OPS
from edge8.exporters.tflite.reader import TfliteFile

BYTES_A_LINE = 16

METHODS = {name.lower(): f"Add{name}" for name in MICRO_OPS.split()}

HEADER = """\
/* Written by edge8. */
#ifndef {macro}_H
#define {macro}_H

#ifdef __cplusplus
extern "C" {{
#endif

/* Pass this to tflite::GetModel. */
extern const unsigned char {symbol}[{size}];
#define {macro}_SIZE {size}

/* For {cpu}, with CMSIS-NN's scratch buffers. Align the arena to 16 bytes. */
#ifndef __ARMCC_VERSION
#define {macro}_ARENA_SIZE {arena}
#else
#define {macro}_ARENA_SIZE {armclang_arena}
#endif

/* For a tflite::MicroMutableOpResolver<{macro}_OP_COUNT>. */
#define {macro}_OP_COUNT {op_count}
#define {macro}_REGISTER_OPS(resolver) \\
  do {{ \\
{registrations}  }} while (0)

/* real = SCALE * (stored - ZERO_POINT). A tensor that is not quantised has 1 and 0. */
{boundary}

#ifdef __cplusplus
}}
#endif

#endif
"""

SOURCE = """\
/* Written by edge8. */
#include "{symbol}.h"

#ifdef __cplusplus
alignas(16)
#else
_Alignas(16)
#endif
const unsigned char {symbol}[{size}] = {{
"""


def write_c_array(
    path: Path, folder: Path, arenas: tuple[int, int], cpu: str | None = None
) -> tuple[Path, Path]:
    """Write `NAME_model.h` and `NAME_model.c`. The second arena is for Arm's own compiler."""
    with blamed_on(path, "it cannot be read"):
        file = TfliteFile(path.read_bytes())
        file.check_fits_micro()
        methods, metadata = _methods(file), file.metadata
        inputs = as_recorded(file.inputs, metadata.inputs) if metadata else file.inputs
        outputs = as_recorded(file.outputs, metadata.outputs) if metadata else file.outputs
    symbol = _identifier(path.stem)
    macro, size = symbol.upper(), len(file.content)
    boundary = [*_defines(f"{macro}_INPUT", inputs), "", *_defines(f"{macro}_OUTPUT", outputs)]
    boundary += _state(macro, inputs, outputs, metadata) if metadata and metadata.state else ()
    header, source = folder / f"{symbol}.h", folder / f"{symbol}.c"
    folder.mkdir(parents=True, exist_ok=True)
    text = HEADER.format(
        symbol=symbol,
        macro=macro,
        size=size,
        arena=arenas[0],
        armclang_arena=arenas[1],
        cpu="a Cortex-M" + re.sub(r"\D", "", cpu) if cpu else "any Cortex-M",
        op_count=len(methods),
        registrations="".join(f"    (resolver).{method}(); \\\n" for method in methods),
        boundary="\n".join(boundary),
    )
    header.write_text(text, "ascii")
    with source.open("w", encoding="ascii") as out:
        out.write(SOURCE.format(symbol=symbol, size=size))
        for start in range(0, size, BYTES_A_LINE):
            row = file.content[start : start + BYTES_A_LINE].hex(",")
            out.write(f"  0x{row.replace(',', ',0x')},\n")
        out.write("};\n")
    return header, source


def _methods(file: TfliteFile) -> list[str]:
    ops = {op.op for op in file.ops(every_subgraph=True)}
    keys = {op: re.sub("^tflite|[-_]", "", op.lower()) for op in ops}
    if missing := sorted(op for op, key in keys.items() if key not in METHODS):
        raise Edge8Error(
            f"TFLite Micro has no kernel for {', '.join(missing)}. Rewrite the model without it."
        )
    return sorted({METHODS[key] for key in keys.values()})


def _defines(prefix: str, slots: Sequence[Slot]) -> Iterator[str]:
    yield f"#define {prefix}_COUNT {len(slots)}"
    for slot in slots:
        # A file stores 1 for a dynamic axis, and Micro never resizes.
        shape = [size if isinstance(size, int) else 1 for size in slot.stored.shape]
        values = {
            "NAME": _literal(slot.port.name),
            "TYPE": _literal(slot.stored.dtype.name),
            "RANK": len(shape),
            "SHAPE": f"{{{', '.join(map(str, shape or [1]))}}}",
            "SCALE": f"{slot.port.scale or 1:.9e}f",
            "ZERO_POINT": f"({slot.port.zero_point})",
        }
        if slot.port.part_of:
            values |= {"PART_OF": _literal(slot.port.part_of), "AXIS": slot.port.axis}
            yield "/* One of consecutive parts of the source's output, along the source's AXIS. */"
        if slot.port.layout != "source":
            yield f"/* Channel-last: the source's axes in the order {slot.port.permutation}. */"
        for key, value in values.items():
            yield f"#define {prefix}_{slot.position}_{key} {value}"


def _state(
    macro: str, inputs: Sequence[Slot], outputs: Sequence[Slot], metadata: Metadata
) -> Iterator[str]:
    yield "\n/* Fill each state's input with its INITIAL codes; a lone one fills it all. After"
    yield "   each run, copy its output to your own memory, and from there to the input. */"
    yield f"#define {macro}_STATE_COUNT {len(metadata.state)}"
    slots = {slot.port.name: slot for slot in (*inputs, *outputs)}
    for number, (name, result) in enumerate(metadata.state):
        start = np.zeros([*map(int, slots[name].spec.shape)]) + metadata.initial_state.get(name, 0)
        codes = slots[name].encode(start).ravel()
        listed = ", ".join(map(str, codes if np.ptp(codes) else codes[:1]))
        values = {
            "INPUT": slots[name].position,
            "OUTPUT": slots[result].position,
            "BYTES": codes.nbytes,
        }
        for key, value in (*values.items(), ("INITIAL", f"{{{listed}}}")):
            yield f"#define {macro}_STATE_{number}_{key} {value}"


def _identifier(stem: str) -> str:
    name = "_".join([*re.findall("[a-z0-9]+", stem.lower()), "model"])
    return f"edge8_{name}" if name[0].isdigit() else name


def _literal(text: str) -> str:
    """Octal escapes leave no quote, trigraph or comment for the compiler to act on."""
    plain = (
        chr(b) if re.fullmatch(rb"[\w .:-]", bytes([b])) else f"\\{b:03o}" for b in text.encode()
    )
    return f'"{"".join(plain)}"'
