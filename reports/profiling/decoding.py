"""Times a language model's bundle: python -m edge8.reports.profiling.decoding BUNDLE THREADS"""

import json
import sys
from pathlib import Path

import numpy as np

from edge8.exporters.runtimes.generators import open_bundle
from edge8.reports.profiling.machine import peak_memory_mb

# A prompt of so many tokens and as many more, if the context holds them.
TIMED_TOKENS, ROUNDS = 128, 2

if __name__ == "__main__":
    timed = open_bundle(Path(sys.argv[1]), int(sys.argv[2]))
    length = min(TIMED_TOKENS, timed.context // 2)
    best = np.max(timed.speeds(length, ROUNDS), 0).tolist()
    print("\n" + json.dumps([timed.runtime, length, *best, int(1e6 * (peak_memory_mb() or 0))]))
