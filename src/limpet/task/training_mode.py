"""Running the model in training mode, but without dropout and without side effects.

In evaluation mode some models take a shortcut that has no graph: a cached tensor, or forces with
`create_graph=self.training`. Training then reaches a parameter in a way that measuring would not.
"""

import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from limpet.data.predictions import Prediction
from limpet.distributed.processes import is_collective
from limpet.errors import NotHeldWarning, UnsupportedError
from limpet.support.modes import kept_attributes, takes_mode
from limpet.support.precision import agreement_tolerance, widen
from limpet.support.seeding import restored_rng
from limpet.task.tracing import ForwardTrace, Sources

_IN_PLACE_OPERATORS = {f"__{name}__" for name in ("set", "setitem", "iadd", "isub", "imul")}
_IN_PLACE_OPERATORS |= {"__itruediv__", "__idiv__", "__ipow__"}
_SDPA_DROPOUT = 4

Traced = tuple[Prediction, ForwardTrace, Sources]


class _UnsafeError(UnsupportedError):
    """Training mode would do what cannot be undone."""


class _NoSideEffects(TorchFunctionMode):
    """Skips dropout, and stops before a parameter is written or another process is called."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._storages = {_storage(parameter) for parameter in model.parameters()} - {0}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if "dropout" in name:
            return args[0] if args else kwargs["input"]
        if name == "scaled_dot_product_attention":
            if len(args) > _SDPA_DROPOUT:
                args = (*args[:_SDPA_DROPOUT], 0.0, *args[_SDPA_DROPOUT + 1 :])
            else:
                kwargs = kwargs | {"dropout_p": 0.0}
        is_in_place = name in _IN_PLACE_OPERATORS or (name[-1:] == "_" and name[-2:] != "__")
        first = args[0] if args else kwargs.get("tensor")
        written = first if is_in_place else kwargs.get("out")
        written = written if isinstance(written, list | tuple) else [written]
        if any(isinstance(t, Tensor) and _storage(t) in self._storages for t in written):
            raise _UnsafeError("In training mode, the model's forward pass rewrites a parameter.")
        if is_collective(func):
            raise _UnsafeError("In training mode, the model's forward pass calls other processes.")
        return func(*args, **kwargs)


def _storage(tensor: Tensor) -> int:
    has_one = tensor.layout == torch.strided and not nn.parameter.is_lazy(tensor)
    return tensor.untyped_storage().data_ptr() if has_one else 0


@contextmanager
def as_in_training(model: nn.Module) -> Iterator[None]:
    """Sets every `training` flag, and afterwards restores each module's attributes.

    PyTorch's own layers and dropout still run in evaluation mode: their flags are off during their
    own calls only, since a parent module may read them.
    """
    modules = list(model.modules())
    with kept_attributes(model), _NoSideEffects(model):
        for module in modules:
            buffers = module._buffers
            buffers.update({name: b.clone() for name, b in buffers.items() if b is not None})
        for module in modules:
            if type(module).train is not nn.Module.train and takes_mode(module.train):
                module.train(True)  # which is where caches are cleared
        for module in modules:
            module.training = not isinstance(module, torch.jit.ScriptModule)  # which takes no hook
            if module.training and _is_plain_layer(module):
                module.register_forward_pre_hook(partial(_set_training, False), prepend=True)
                module.register_forward_hook(partial(_set_training, True), always_call=True)
        yield


def _set_training(training: bool, module: nn.Module, *_: Any) -> None:
    module.training = training


def _is_plain_layer(module: nn.Module) -> bool:
    """Its training mode means noise or batch statistics, and nothing else."""
    kind = type(module)
    is_norm = isinstance(module, nn.modules.batchnorm._NormBase)
    is_builtin = kind.__module__.startswith("torch.") and kind is not nn.Sequential
    return is_norm or is_builtin or "drop" in kind.__name__.lower()


def has_keyed_caches(model: nn.Module) -> bool:
    return any(
        any(isinstance(each, Tensor) for each in value.values())
        for module in model.modules()
        for name, value in vars(module).items()
        if isinstance(value, dict) and name not in ("_parameters", "_buffers")
    )


def training_reaches_more(
    model: nn.Module,
    measured: Collection[str],
    traced: Traced,
    run_traced: Callable[[], Traced],
) -> bool:
    """Whether to measure `as_in_training`, since that gives the same outputs with more of a graph.

    If it reaches more but gives other outputs, neither mode gives the right value, so it warns.
    """
    prediction, trace, sources = traced
    unreached = [name for name in measured if name not in sources.parameters]
    if not (unreached or sources.detached or sources.stored):
        return False
    # Nothing goes backward from this run, so it need not keep its activations.
    not_saving = torch.autograd.graph.saved_tensors_hooks(lambda _: None, torch.as_tensor)
    try:
        with restored_rng() as drew, nullcontext() if trace.differentiates else not_saving:
            with as_in_training(model):
                in_training, _, trained = run_traced()
            is_noisy = drew()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # a model may well need labels or larger batches to train
        owners = {name: model.get_submodule(name.rpartition(".")[0]) for name in unreached}
        merged = [n for n, owner in owners.items() if type(owner).train is not nn.Module.train]
        if merged and isinstance(error, _UnsafeError):
            _warn(
                merged,
                "its module's `eval()` has merged it into a weight. Call `model.train()` first",
            )
        elif trace.differentiates and (cut := [n for n in measured if n in sources.detached]):
            _warn(cut, _CREATE_GRAPH)
        return False

    attached = sources.detached - trained.detached
    gained = [n for n in measured if n in trained.parameters and (n in attached or n in unreached)]
    has_cache = sources.stored > trained.stored
    if not gained and not has_cache:
        return False
    if not is_noisy and _agree(prediction.outputs, in_training.outputs):
        return True
    # A parameter that affects only training's noise, such as a mask token, needs no warning.
    missed = gained if has_cache or not is_noisy else [n for n in gained if n in attached]
    if missed:
        cause = "the model takes another path, or uses a tensor that it has cached. Clear the cache"
        cause += " with `model.train()`, or take that path in `forward=`"
        _warn(missed, _CREATE_GRAPH if trace.differentiates else cause)
    return False


_CREATE_GRAPH = "it calls torch.autograd.grad without a graph. Pass create_graph=True there"


def _warn(names: list[str], cause: str) -> None:
    warnings.warn(
        f"Training reaches {names[0]!r} ({len(names)} parameters in all) in a way that measuring "
        f"does not, so its curvature is too low or zero: in evaluation mode, {cause}.",
        NotHeldWarning,
        stacklevel=2,
    )


def _agree(first: Tensor, second: Tensor) -> bool:
    if first.shape != second.shape:
        return False
    tolerance = agreement_tolerance(first.dtype) / 100
    first, second = (widen(values.detach()).nan_to_num(0, 0, 0) for values in (first, second))
    return bool((first - second).norm() <= tolerance * first.norm())
