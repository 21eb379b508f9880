"""Spreads calibration over the cores, and keeps its memory down.

Most of its ops are too small for torch to split well, so the model runs ahead of the tallying.
Threads that each make many small calls only fight over Python's lock, so those stay in one.
"""

import ctypes
import platform
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import torch
from threadpoolctl import threadpool_limits


@contextmanager
def one_thread() -> Iterator[int]:
    """Keep torch and numpy from spinning on other cores. Gives the number that torch had."""
    cores = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with threadpool_limits(1, "blas"):
            yield cores
    finally:
        torch.set_num_threads(cores)


@contextmanager
def ahead[Item, Result](
    work: Callable[[Item], Result], items: Iterable[Item], count: int
) -> Iterator[Iterator[Result]]:
    """The results in order. While the caller uses one, other threads work on the next `count`."""
    running: deque[Future[Result]] = deque()

    def results(pool: ThreadPoolExecutor) -> Iterator[Result]:
        for item in items:
            running.append(pool.submit(work, item))
            if len(running) > count:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()

    with one_thread() as cores:
        workers = min(count, cores)
        share = max((cores - 1) // workers, 1)
        with ThreadPoolExecutor(workers, "edge8", torch.set_num_threads, (share,)) as pool:
            yield results(pool)


def return_freed_memory() -> None:
    """glibc keeps what one thread freed, where a later step on another cannot use it."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
