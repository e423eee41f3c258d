"""Exact Hessian-vector products of a task's mean loss, by double backward."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from limpet.data.batches import Batch
from limpet.errors import UnsupportedError
from limpet.gradients.graph import Graph
from limpet.gradients.runs import Run, Runs
from limpet.gradients.second_derivatives import recording
from limpet.support.precision import wide_dtype
from limpet.task import Task

Vector = dict[str, Tensor]


@contextmanager
def in_full_precision(task: Task) -> Iterator[Task]:
    """Puts float32 copies in place of half-precision weights: second derivatives underflow."""
    copies: dict[Tensor, Tensor] = {}
    with ExitStack() as stack:
        for module in task.model.modules():
            for tensors in cast(list[dict[str, Any]], [module._parameters, module._buffers]):
                for name, tensor in list(tensors.items()):
                    if tensor is not None and tensor.dtype in (torch.float16, torch.bfloat16):
                        if tensor not in copies:
                            copies[tensor] = tensor.detach().float()
                        stack.callback(tensors.__setitem__, name, tensor)
                        tensors[name] = copies[tensor].requires_grad_(tensor.requires_grad)
        parameters = {name: copies.get(value, value) for name, value in task.parameters.items()}
        yield replace(task, parameters=parameters, widened=bool(copies))


class Hessian:
    """Of a task's mean loss. The model's custom functions are checked once for all products."""

    def __init__(self, task: Task, runs: Runs) -> None:
        self._task = task
        self._runs = runs
        self._checked: set[type] = set()

    def product(self, vector: Vector) -> tuple[Vector, int, float]:
        """H v for the parameters that the outputs use, the number of examples, and the loss."""
        task = self._task
        # The momentum of a converged model is small enough for its products to underflow.
        scale = max(float(values.abs().max()) for values in vector.values() if values.numel())
        scaled = {name: (v / scale).to(task.parameters[name]) for name, v in vector.items()}
        total: Vector = {}
        examples, loss = 0, 0.0
        with sdpa_kernel(SDPBackend.MATH):  # fused attention has no double backward
            for batch, size in task.batches():
                run = self._runs.run(batch)
                loss += _add_run(run, task.parameters, scaled, total)
                functions = run.graph.python_functions
                del run
                self._check(functions - self._checked, batch)
                examples += size
        task.require_counted_targets()
        examples, loss = sum(task.processes.gather(examples)), sum(task.processes.gather(loss))
        product = task.total({name: sums.mul_(scale / examples) for name, sums in total.items()})
        return product, examples, loss / examples

    def _check(self, functions: set[type], batch: Batch) -> None:
        if not functions:
            return
        self._checked |= functions
        with recording(functions, set(self._task.parameters.values())) as calls:
            self._task.distribution(batch)
        for call in calls:
            if not call.has_second_derivative():
                name = call.function.__name__
                raise _no_second_derivative(f"the backward of {name} is not differentiable")


def _add_run(run: Run, parameters: dict[str, Tensor], vector: Vector, total: Vector) -> float:
    if run.problem is not None:
        raise _no_second_derivative(run.problem)
    if run.graph.has_float16:
        raise UnsupportedError(
            "The forward pass casts to float16, in which second derivatives underflow to zero. "
            "Leave autocast out of `forward=` for HessianFree, or use bfloat16."
        )
    loss = run.distribution.loss()
    first = torch.autograd.grad(loss, [*parameters.values()], create_graph=True, allow_unused=True)
    gradients = {name: g for name, g in zip(parameters, first, strict=True) if g is not None}
    for name in gradients.keys() - total.keys():
        parameter = parameters[name]
        total[name] = parameter.new_zeros(parameter.shape, dtype=wide_dtype(parameter))

    curved = {name: g for name, g in gradients.items() if g.requires_grad and name in vector}
    if curved:
        # Autograd would skip these nodes, and their terms with them, silently.
        if any(node.name() == "torch::autograd::Error" for node in Graph(*curved.values()).nodes):
            raise _no_second_derivative("a function is marked once_differentiable")
        try:
            products = torch.autograd.grad(
                [gradient.to_dense() for gradient in curved.values()],
                [parameters[name] for name in gradients],
                [vector[name] for name in curved],
                allow_unused=True,
            )
        except RuntimeError as error:
            if isinstance(error, NotImplementedError) or "not implemented" in str(error):
                raise _no_second_derivative(str(error).splitlines()[0]) from error
            raise
        for name, product in zip(gradients, products, strict=True):
            if product is not None:
                total[name] += product.to_dense()
    return float(loss.detach())


def _no_second_derivative(cause: str) -> UnsupportedError:
    return UnsupportedError(
        f"HessianFree needs second derivatives, and the model lacks one: {cause}. Leave the "
        "parameters before that operation out with `parameters=`, or use DiagonalFisher."
    )
