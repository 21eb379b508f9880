import shutil
import subprocess

import numpy as np
import pytest
from runtime_files import int8_tflite

from edge8.exporters.errors import Edge8Error
from edge8.exporters.tflite.c_array import write_c_array

NAME = 'x" */ ??/ \\\n#error é'

PROGRAM = r"""
#include <stdint.h>
#include <stdio.h>
#include "edge8_8_bit_net_model.h"
#define M(name) EDGE8_8_BIT_NET_MODEL_##name

static void conv(void) { printf("conv "); }
static void bend(void) { printf("tanh "); }

int main(void) {
  struct { void (*AddConv2D)(void), (*AddTanh)(void); } resolver = {conv, bend};
  int shape[M(INPUT_0_RANK)] = M(INPUT_0_SHAPE);
  M(REGISTER_OPS)(resolver);
  printf("%d %d %d %d %s %d %a %d|%s|", M(OP_COUNT), M(ARENA_SIZE),
         (int)((uintptr_t)edge8_8_bit_net_model % 16), shape[3], M(INPUT_0_TYPE),
         M(INPUT_0_ZERO_POINT), M(INPUT_0_SCALE), M(OUTPUT_COUNT), M(INPUT_0_NAME));
  fwrite(edge8_8_bit_net_model, 1, M(SIZE), stdout);
  return 0;
}
"""


@pytest.mark.parametrize("compiler", [("gcc", "-std=c11"), ("g++", "-std=c++17")])
def test_the_source_compiles_and_holds_the_file(tmp_path, compiler):
    if not shutil.which(compiler[0]):
        pytest.skip(f"needs {compiler[0]}")
    path = int8_tflite(tmp_path / "8-bit (net).tflite", name=NAME)
    _, source = write_c_array(path, tmp_path, (2048, 4096))
    (tmp_path / "main.c").write_text(PROGRAM)
    flags = ["-Wall", "-Wextra", "-Werror", "-pedantic", "-o", "program"]
    subprocess.run([*compiler, *flags, "main.c", source], cwd=tmp_path, check=True)
    facts, name, content = subprocess.check_output(tmp_path / "program").split(b"|", 2)
    *words, scale, outputs = facts.decode().split()
    assert words == ["conv", "tanh", "2", "2048", "0", "3", "int8", "3"]
    assert (float.fromhex(scale), outputs) == (np.float32(0.01), "1")
    assert (name.decode(), content) == (NAME, path.read_bytes())


def test_an_op_that_micro_lacks_is_refused(tmp_path):
    with pytest.raises(Edge8Error, match="no kernel for GELU"):
        write_c_array(int8_tflite(tmp_path / "a.tflite", "GELU"), tmp_path / "c", (2048, 2048))
    assert not (tmp_path / "c").exists()
