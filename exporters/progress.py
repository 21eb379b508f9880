"""Long loops announce themselves here; the command line listens and draws."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

listener: ContextVar[Callable[[str, int, int], None] | None] = ContextVar("listener", default=None)


def track[T](items: Iterable[T], step: str, total: int) -> Iterator[T]:
    """Yield the items, and tell the listener `(step, done, total)` as they pass."""
    notify = listener.get() or (lambda *_: None)
    notify(step, 0, total)
    for done, item in enumerate(items, 1):
        yield item
        notify(step, done, total)


@contextmanager
def unannounced() -> Iterator[None]:
    """For loops within one that announces itself."""
    token = listener.set(None)
    try:
        yield
    finally:
        listener.reset(token)
