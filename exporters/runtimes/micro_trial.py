"""A script: run a file once on TFLite Micro, then look for a small arena that holds it.

It prints the size of each arena that works, so a crash in one that is too
small loses nothing.
"""

import re
import sys
from pathlib import Path

import numpy as np

from edge8.exporters.runtimes.quiet import quiet

AMPLE = 2**30  # only the pages in use are ever touched
ALIGNMENT = 16


def main(path: Path, inputs: int) -> None:
    from tflite_micro import runtime

    content = path.read_bytes()
    interpreter = runtime.Interpreter.from_bytes(content, arena_size=AMPLE)
    for position in range(inputs):  # the arena's leftovers would not do as indices
        details = interpreter.get_input_details(position)
        interpreter.set_input(np.zeros(details["shape"], details["dtype"]), position)
    interpreter.invoke()  # some kernels refuse a type only now
    with quiet() as chatter:
        interpreter.print_allocations()
    (total,) = re.findall(r"Arena allocation total (\d+)", chatter.text)
    used = -(-int(total) // ALIGNMENT) * ALIGNMENT
    # Planning needs scratch space beyond what stays in use, and Micro does not say how much.
    for margin in (*(ALIGNMENT << power for power in range(16, -1, -1)), 0):
        runtime.Interpreter.from_bytes(content, arena_size=used + margin)
        print("arena", used + margin, flush=True)


if __name__ == "__main__":
    try:
        main(Path(sys.argv[1]), int(sys.argv[2]))
    except RuntimeError as fault:
        sys.exit(str(fault))
