"""Keep what native libraries write away from the terminal. Runs on devices too."""

from __future__ import annotations

import os
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager

# Two threads that swapped the descriptors at once could leave them swapped.
_LOCK = threading.RLock()


class Chatter:
    """`text` is filled in when the block ends."""

    text = ""


@contextmanager
def quiet() -> Iterator[Chatter]:
    """Collect everything that is written to the process's standard output and error."""
    chatter = Chatter()
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    with _LOCK, tempfile.TemporaryFile() as sink:
        saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
        try:
            for descriptor in saved:
                os.dup2(sink.fileno(), descriptor)
            yield chatter
        finally:
            for descriptor, original in saved.items():
                os.dup2(original, descriptor)
                os.close(original)
            sink.seek(0)
            chatter.text = sink.read().decode(errors="replace")
