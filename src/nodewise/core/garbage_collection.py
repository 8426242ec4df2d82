"""Spares a process the time that Python's collector would spend on its libraries.

Snakemake, MLflow and torch each make objects by the hundred thousand, which live as long as the
process. Walking them takes a fifth of the time of their import, and again as much at the exit.
"""

import atexit
import contextlib
import gc
from collections.abc import Iterator

# Python's own is 700.
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


def collect_rarely() -> None:
    """For a process that holds no tensors, so that late garbage costs it little memory."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)


@contextlib.contextmanager
def importing_for_good() -> Iterator[None]:
    """The collector rests meanwhile, and never looks at what exists by the end."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
