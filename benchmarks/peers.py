"""The exact diagonal Fisher by other libraries. They are not dependencies of limpet:

    pip install --no-deps nngeometry backpack-for-pytorch einops unfoldNd

Each function takes a model and returns a function from batches to the flat Fisher.
"""

import copy
from collections.abc import Callable
from importlib.util import find_spec

import torch
from timing import Batch
from torch import Tensor, nn
from torch.func import functional_call, jacrev, vmap

import limpet

Fisher = Callable[[list[Batch]], Tensor]


def _flat(tensors) -> Tensor:
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def _count(batches: list[Batch]) -> int:
    return sum(len(labels) for _, labels in batches)


def with_limpet(model: nn.Module) -> Fisher:
    return lambda batches: _flat(limpet.importance(model, batches).values())


def with_nngeometry(model: nn.Module) -> Fisher:
    from nngeometry.metrics import FIM
    from nngeometry.object import PMatDiag
    from torch.utils.data import DataLoader

    model = copy.deepcopy(model).to(memory_format=torch.contiguous_format)  # it needs views
    device = next(model.parameters()).device

    def fisher(batches: list[Batch]) -> Tensor:
        # It reads the number of examples from the loader's sampler.
        ready = iter(batches)
        loader = DataLoader(
            range(_count(batches)), len(batches[0][1]), collate_fn=lambda _: next(ready)
        )
        return FIM(model, loader, PMatDiag, device=device).get_diag()

    return fisher


def with_backpack(model: nn.Module) -> Fisher:
    from backpack import backpack, extend
    from backpack.extensions import DiagGGNExact

    residual = any(isinstance(module, nn.Conv2d) for module in model.modules())
    extended = extend(copy.deepcopy(model), use_converter=residual).eval()
    parameters = [extended.get_parameter(name) for name, _ in model.named_parameters()]
    loss = extend(nn.CrossEntropyLoss(reduction="sum"))

    def fisher(batches: list[Batch]) -> Tensor:
        total = 0
        for inputs, labels in batches:
            with backpack(DiagGGNExact()):
                loss(extended(inputs), labels).backward()
            total = total + _flat(parameter.diag_ggn_exact for parameter in parameters)
        return total / _count(batches)

    return fisher


def with_vmap(model: nn.Module) -> Fisher:
    weights = {name: parameter.detach() for name, parameter in model.named_parameters()}

    def scaled_log_probabilities(weights: dict[str, Tensor], example: Tensor) -> Tensor:
        log_p = functional_call(model, weights, example[None])[0].log_softmax(0)
        return log_p * (log_p.detach() / 2).exp()

    jacobians = vmap(jacrev(scaled_log_probabilities), in_dims=(None, 0))

    def fisher(batches: list[Batch]) -> Tensor:
        total = 0
        for inputs, _ in batches:
            total = total + _flat(
                j.square().sum((0, 1)) for j in jacobians(weights, inputs).values()
            )
        return total / _count(batches)

    return fisher


def with_loop(model: nn.Module) -> Fisher:
    parameters = list(model.parameters())

    def fisher(batches: list[Batch]) -> Tensor:
        totals = [torch.zeros_like(parameter) for parameter in parameters]
        for example in torch.cat([inputs for inputs, _ in batches]):
            for log_p in model(example[None])[0].log_softmax(0):
                gradients = torch.autograd.grad(log_p, parameters, retain_graph=True)
                probability = float(log_p.detach().exp())
                for total, gradient in zip(totals, gradients, strict=True):
                    total.addcmul_(gradient, gradient, value=probability)
        return _flat(totals) / _count(batches)

    return fisher


def installed() -> dict[str, Callable[[nn.Module], Fisher]]:
    libraries = {"NNGeometry": with_nngeometry, "BackPACK": with_backpack}
    found = {name: make for name, make in libraries.items() if find_spec(name.lower())}
    for name in libraries.keys() - found.keys():
        print(f"{name} is not installed, and is left out.")
    return {**found, "vmap": with_vmap, "loop": with_loop}
