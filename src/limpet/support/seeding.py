"""The global random generators: torch's on the CPU and on each GPU, NumPy's and Python's."""

import random
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch


@contextmanager
def restored_rng() -> Iterator[Callable[[], bool]]:
    """Restores them afterwards. The function tells whether anything was drawn."""
    numpy = sys.modules.get("numpy")

    def states() -> list[Any]:
        of_torch = [generator.get_state() for generator in _of_torch()]
        of_numpy = numpy.random.get_state() if numpy else (None, torch.empty(0))
        return [[s.tolist() for s in (*of_torch, of_numpy[1])], of_numpy[2:], random.getstate()]

    with ExitStack() as stack:
        for generator in _of_torch():
            stack.callback(generator.set_state, generator.get_state())
        stack.callback(random.setstate, random.getstate())
        if numpy:
            stack.callback(numpy.random.set_state, numpy.random.get_state())
        before = states()
        yield lambda: states() != before


@contextmanager
def seeded() -> Iterator[None]:
    """Seeds them, so that random augmentation repeats, and restores them afterwards."""
    with restored_rng():
        for generator in _of_torch():
            generator.manual_seed(0)
        random.seed(0)
        if numpy := sys.modules.get("numpy"):
            numpy.random.seed(0)
        yield


def _of_torch() -> list[torch.Generator]:
    """CUDA has none until it is first used."""
    return [torch.default_generator, *torch.cuda.default_generators]
