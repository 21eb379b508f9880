"""What CMSIS-NN needs of a file. The sizes are those measured under qemu; see docs/targets.md."""

import subprocess

import numpy as np
import pytest
import torch
from cortex_cases import LIMIT_CASES, NETWORKS, written
from small_networks import normal, seeded, sqnr
from torch import nn

import edge8
from edge8.exporters.runtimes.open import open_file
from edge8.exporters.runtimes.session import made_up_inputs
from edge8.exporters.targets.micro import MICRO
from edge8.exporters.tflite.detours import DETOURS
from edge8.exporters.tflite.reader import TfliteFile

# By network and bits, the least arena in which it loads and runs on a Cortex-M4 and an M55.
ARENAS = {
    ("dense", 8): (1808, 2064),
    ("dense", 16): (2944, 2944),
    ("deep", 8): (14752, 14752),
    ("deep", 16): (19664, 28880),
    ("depthwise", 8): (6816, 17616),
    ("depthwise", 16): (9616, 9616),
    ("one row", 8): (3392, 3872),
    ("one row", 16): (5744, 5744),
    ("transposed", 8): (4384, 4416),
    ("transposed", 16): (15296, 15296),
    ("attention", 8): (1440, 1504),
    ("attention", 16): (4480, 4480),
}

# Stands in for the board: it gives the bytes in the file `output` if its input is the file `input`.
BOARD = r"""
#include <stdio.h>
#include "SELF_TEST.h"
struct Tensor { size_t bytes; struct { char raw[256]; } data; };
struct Board {
  Tensor x{}, y{}, known{};
  Tensor* input(int) { return &x; }
  Tensor* output(int) { return &y; }
  int Invoke() { return memcmp(x.data.raw, known.data.raw, x.bytes); }
};
int main() {
  Board board;
  board.x.bytes = fread(board.known.data.raw, 1, 256, fopen("input", "rb"));
  board.y.bytes = fread(board.y.data.raw, 1, 256, fopen("output", "rb"));
  printf("%ld", SELF_TEST(board));
}
"""


def broken(path):
    return {
        limit.detour
        for op in TfliteFile(path.read_bytes()).ops()
        if (limit := MICRO.broken_limit(op))
    }


@pytest.mark.parametrize("detour", DETOURS)
def test_each_limit_is_met_and_written_around(detour, tmp_path):
    *_, plain = written(*LIMIT_CASES[detour], tmp_path / "plain.tflite", kernel_limits={})
    module, x, path = written(*LIMIT_CASES[detour], tmp_path / "a.tflite")
    assert detour in broken(plain)
    assert not broken(path)
    runner = open_file(path)
    (found,) = runner.run({runner.metadata.inputs[0].name: x})
    with torch.no_grad():
        expected = np.concatenate([module(torch.from_numpy(row[None])) for row in x])
    assert sqnr(expected, found) > 25


@pytest.mark.parametrize(("name", "bits"), ARENAS)
def test_the_arena_is_enough_and_not_much_more(name, bits, tmp_path):
    session = open_file(written(*NETWORKS[name], bits, tmp_path / "a.tflite")[2]).session
    for cpu, needed in zip(("Cortex-M4", "Cortex-M55"), ARENAS[name, bits], strict=True):
        assert needed <= session.device_arena(cpu) <= 1.1 * needed
        assert needed <= session.device_arena(None)


def test_a_table_reads_an_image_of_one_pixel(tmp_path):
    def build():
        return nn.Sequential(nn.Conv2d(4, 3, 4), nn.Mish(), nn.Conv2d(3, 8, 1))

    module, x, path = written(build, (4, 4, 4), 8, tmp_path / "a.tflite")
    (found,) = open_file(path).run({"input": x})
    assert sqnr(module(torch.from_numpy(x)).detach(), found) > 25


def test_the_self_test_tells_a_sound_build_from_a_wrong_one(tmp_path):
    result = edge8.quantize(seeded(lambda: nn.Linear(16, 8)), normal(60, 16), "tflite-micro")
    session = open_file(path := result.save(tmp_path)["tflite-micro"]).session
    (x,) = made_up_inputs(session.inputs)
    (y,) = session.bind([x])()
    symbol = f"{path.stem}_model_self_test".lower().replace(".", "_").replace("-", "_")
    (tmp_path / "main.cc").write_text(BOARD.replace("SELF_TEST", symbol))
    subprocess.run(["g++", "-Wall", "-Wextra", "-Werror", "main.cc"], cwd=tmp_path, check=True)

    def verdict(x, y):
        x.tofile(tmp_path / "input")
        y.tofile(tmp_path / "output")
        return int(subprocess.check_output("./a.out", cwd=tmp_path))

    assert [verdict(x, y), verdict(x, y ^ 4), verdict(x[:, :8], y)] == [0, 4, -1]
