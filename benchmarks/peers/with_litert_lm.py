"""litert-torch's export of a language model for LiteRT-LM, with int8 weights."""

import runpy
import sys

from benchmarks.cases import CONTEXT, Case
from benchmarks.peers import kernels


def main() -> None:
    case, given = Case.parse("out")
    kernels.do_without()
    sys.argv[1:] = [
        *(str(case.float_file), str(given.out.parent), "--quantization_recipe=dynamic_wi8_afp32"),
        *(f"--cache_length={CONTEXT}", "--prefill_lengths=[16,128]"),
    ]
    runpy.run_module("litert_torch.generative.export_hf", run_name="__main__")


if __name__ == "__main__":
    main()
