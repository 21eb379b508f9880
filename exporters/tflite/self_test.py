"""A C++ header with which firmware proves that its build computes what was measured."""

import textwrap
from collections.abc import Iterator, Sequence
from pathlib import Path

from edge8.exporters.boundary import Array

HEADER = """\
// Written by edge8. The input is noise, and holds none of your data.
#ifndef {macro}_H
#define {macro}_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

// Call it with a tflite::MicroInterpreter, after AllocateTensors. It gives the largest difference
// from the expected codes, or -1 if the model does not run. A sound build gives 0, or a few codes
// if its release of TFLite Micro rounds otherwise.
template <typename Interpreter>
long {symbol}(Interpreter& interpreter) {{
{arrays}
{copies}
  if (interpreter.Invoke() != 0) return -1;
  long worst = 0;
{comparisons}
  return worst;
}}

#endif
"""
COPY = """\
  if (interpreter.input({i})->bytes != sizeof input{i}) return -1;
  memcpy(interpreter.input({i})->data.raw, input{i}, sizeof input{i});"""
COMPARISON = """\
  for (size_t i = 0; i < {size}; ++i) {{
    long found = reinterpret_cast<const {type}*>(interpreter.output({i})->data.raw)[i];
    long difference = found > output{i}[i] ? found - output{i}[i] : output{i}[i] - found;
    if (difference > worst) worst = difference;
  }}"""


def write_self_test(model_header: Path, inputs: Sequence[Array], outputs: Sequence[Array]) -> Path:
    symbol = f"{model_header.stem}_self_test"
    text = HEADER.format(
        macro=symbol.upper(),
        symbol=symbol,
        arrays="\n".join([*_arrays("input", inputs), *_arrays("output", outputs)]),
        copies="\n".join(COPY.format(i=i) for i in range(len(inputs))),
        comparisons="\n".join(
            COMPARISON.format(i=i, size=y.size, type=_type(y)) for i, y in enumerate(outputs)
        ),
    )
    (path := model_header.with_stem(symbol)).write_text(text, "ascii")
    return path


def _type(array: Array) -> str:
    return "bool" if array.dtype == bool else f"{array.dtype}_t"


def _arrays(side: str, arrays: Sequence[Array]) -> Iterator[str]:
    for i, array in enumerate(arrays):
        codes = ", ".join(map(str, array.astype(int).ravel().tolist()))
        lines = textwrap.indent(textwrap.fill(codes, 96), "    ")
        yield f"  static const {_type(array)} {side}{i}[] = {{\n{lines}\n  }};"
