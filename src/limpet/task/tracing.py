"""Tracing one forward pass, to learn which checks a model needs."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

# Routing with a capacity needs a selection, a ranking or a count.
_ROUTING = {"argmax", "argsort", "argwhere", "bincount", "kthvalue", "nonzero", "one_hot", "sort"}
_ROUTING |= {"masked_select", "topk", "tolist", "unique"}
_REDUCTIONS = {"amax", "amin", "max", "mean", "median", "min", "std", "sum", "var"}
# Of these, only the first argument's values matter; and of the next, none.
_FIRST_ONLY = {"to", "type_as", "expand_as", "view_as", "reshape_as"}
_SHAPE_ONLY = {"empty_like", "full_like", "ones_like", "rand_like", "randn_like", "zeros_like"}
_SHAPE_ONLY |= {"new_empty", "new_full", "new_ones", "new_tensor", "new_zeros"}

_Bits = tuple[int, int]
"""A bit for each source of a tensor: all of them, and those that reach it without a graph."""


@dataclass(frozen=True)
class Sources:
    """What some outputs were computed from."""

    parameters: frozenset[str] = frozenset()
    detached: frozenset[str] = frozenset()
    """Parameters that reach them, on one path at least, through a value without a graph."""
    stored: int = 0
    """How many tensors that were there before, and are no parameter, buffer or input."""


class ForwardTrace(TorchFunctionMode):
    """Records which kinds of operation run, and what each tensor was computed from."""

    def __init__(self, model: nn.Module, inputs: Iterable[Tensor] = ()) -> None:
        super().__init__()
        self.routes = False
        """The data may decide where rows go, as in a mixture of experts, or they are pooled."""
        self.dtypes: set[torch.dtype] = set()
        self.differentiates = False
        """The forward pass calls `torch.autograd.grad`."""
        self.ends_in: str | None = None
        """`"softmax"` or `"sigmoid"`, if the outputs are probabilities and not logits."""
        self._last_probabilities: tuple[str, Tensor] | None = None
        parameters = dict(model.named_parameters())
        self._names = list(parameters)
        self._bits: dict[int, _Bits] = {id(buffer): (0, 0) for buffer in model.buffers()}
        self._input, self._pooled = 1 << len(parameters), 2 << len(parameters)
        self._bits |= {id(tensor): (self._input, 0) for tensor in inputs}
        self._bits |= {id(p): (1 << bit, 0) for bit, p in enumerate(parameters.values())}
        self._trainable = sum(p.requires_grad << bit for bit, p in enumerate(parameters.values()))
        self._next_bit = len(parameters) + 2
        self._stored: list[Tensor] = []

    def sources(self, outputs: Tensor) -> Sources:
        """Call it once, after the pass."""
        every, detached = self._joined([outputs])
        if self._last_probabilities is not None:
            name, last = self._last_probabilities
            self.ends_in = name if outputs is last or outputs._base is last else None
        self._bits, self._stored, self._last_probabilities = {}, [], None
        self.routes |= bool(every & self._pooled)

        def named(bits: int) -> frozenset[str]:
            return frozenset(name for bit, name in enumerate(self._names) if bits >> bit & 1)

        stored = (every >> len(self._names) + 2).bit_count()
        return Sources(named(every), named(detached & self._trainable), stored)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **kwargs) if kwargs else func(*args)
        name = getattr(func, "__name__", "")
        if name in _ROUTING or (name in _MAY_ROUTE and _MAY_ROUTE[name](*args, **kwargs or {})):
            self.routes = True
        if name in ("softmax", "sigmoid"):
            self._last_probabilities = name, result
        if name == "__setitem__":
            self._note(args[:1], args, written=True)
        elif isinstance(result, Tensor | tuple | list) and not isinstance(result, torch.Size):
            self.differentiates |= func is torch.autograd.grad
            if name in _SHAPE_ONLY or name in _FIRST_ONLY:
                read = args[: name in _FIRST_ONLY]
            else:
                read = (*args, *kwargs.values()) if kwargs else args
            written = bool(args) and result is args[0]
            self._note((result,) if isinstance(result, Tensor) else result, read, written=written)
            if name in _REDUCTIONS and args and _reduces_rows(*args, **kwargs or {}):
                self._note_pooling(result if isinstance(result, Tensor) else result[0])
        return result

    def _note_pooling(self, result: Tensor) -> None:
        every, detached = self._bits[id(result)]
        if every & self._input:
            self._bits[id(result)] = every | self._pooled, detached

    def _note(self, results: Iterable[Any], read: Iterable[Any], *, written: bool) -> None:
        every, detached = self._joined(_among(read))
        # A custom function's forward runs without a graph, and its result gets one afterwards.
        is_in_function = not torch._C._is_fwd_grad_enabled()
        for result in results:
            if not isinstance(result, Tensor):
                continue
            if result.is_floating_point():
                self.dtypes.add(result.dtype)
            elif not result.is_complex():
                # An index has no gradient, but a quantised weight is still a source.
                self._bits[id(result)] = every & ~self._trainable, 0
                continue
            is_cut = not (result.requires_grad or is_in_function)
            self._bits[id(result)] = every, (every if is_cut else detached)
            if written and (base := result._base) is not None:
                before = self._bits.get(id(base), (0, 0))
                self._bits[id(base)] = before[0] | every, before[1] | detached

    def _joined(self, tensors: Iterable[Tensor]) -> _Bits:
        every = detached = 0
        for tensor in tensors:
            if (bits := self._bits.get(id(tensor))) is None:
                is_stored = tensor.is_floating_point()
                bits = self._bits[id(tensor)] = is_stored << self._next_bit, 0
                self._next_bit += is_stored
                self._stored.append(tensor)  # or another tensor could get its id
            every, detached = every | bits[0], detached | bits[1]
        return every, detached


def _among(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from (item for item in value if isinstance(item, Tensor))


def _counts_rows(input: Tensor, dim: int = 0, **_: Any) -> bool:
    """Counting along a sequence, as positions are found, stays within an example."""
    return input.ndim < 2 or dim not in (-1, input.ndim - 1)


def _reduces_rows(_: Any, dim: Any = None, *more: Any, axis: Any = None, **options: Any) -> bool:
    dim = axis if dim is None else dim
    return not isinstance(dim, Tensor) and (not dim or (isinstance(dim, tuple | list) and 0 in dim))


def _picks_by_mask(_: Tensor, index: Any) -> bool:
    return any(each.dtype == torch.bool for each in _among([index]))


_MAY_ROUTE: dict[str, Callable[..., bool]] = {
    "cumsum": _counts_rows,
    "where": lambda *args, **kwargs: len(args) + len(kwargs) == 1,
    "__getitem__": _picks_by_mask,
}
