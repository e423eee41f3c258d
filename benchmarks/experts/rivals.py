"""Other ways to merge experts. Each yields its settings with the change to the base they give."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor, nn
from torch.nn import functional as F

Weights = dict[str, Tensor]
Candidates = Iterator[tuple[dict[str, float], Weights]]


@dataclass
class Expert:
    change: Weights
    """Its weights less the base's."""
    fisher: Weights
    moments: Weights
    """The mean of `a aᵀ` over each layer's inputs, by the layer's name. A trained bias adds a 1."""
    inputs_first: bool = False
    """Weights are stored as (inputs, outputs), as GPT-2's are."""


def average(experts: list[Expert]) -> Candidates:
    yield {}, _times(1 / len(experts), _sum(experts))


def task_arithmetic(experts: list[Expert]) -> Candidates:
    """Ilharco et al., 2023: the sum of the changes, scaled."""
    total = _sum(experts)
    for scale in (0.2, 0.3, 0.4, 0.5, 0.6, 0.8, 1.0, 1.3, 1.7, 2.2, 3.0):
        if scale <= 0.6 * len(experts):
            yield {"scale": scale}, _times(scale, total)


def ties(experts: list[Expert]) -> Candidates:
    """Yadav et al., 2023: keep the largest changes, and average those of the prevailing sign."""
    for density in (0.1, 0.2, 0.5, 1.0):
        least = [_least_kept(expert.change, density) for expert in experts]
        merged = {}
        for name in experts[0].change:
            changes = [expert.change[name] for expert in experts]
            kept = torch.stack([c * (c.abs() >= t) for c, t in zip(changes, least, strict=True)])
            agree = kept.sign() == kept.sum(0).sign()
            merged[name] = (kept * agree).sum(0) / agree.sum(0).clamp_min(1)
        for scale in (0.5, 0.75, 1.0, 1.4, 2.0, 2.8, 4.0, 5.6):
            if scale <= len(experts):
                yield {"density": density, "scale": scale}, _times(scale, merged)


def diagonal_fisher(experts: list[Expert]) -> Candidates:
    """Matena and Raffel, 2022, with a pull towards the base like limpet's."""
    for damping in (1e-6, 1e-3, 1e-2, 1e-1, 1.0):
        merged = {}
        for name in experts[0].change:
            total = sum(expert.fisher[name] for expert in experts)
            pull = sum(expert.fisher[name] * expert.change[name] for expert in experts)
            merged[name] = pull / (total + damping * total.mean())
        yield {"damping": damping}, merged


def regmean(experts: list[Expert]) -> Candidates:
    """Jin et al., 2023, whose α scales the moments off their diagonal; with that pull too."""
    layers = {}
    for layer in experts[0].moments:
        pairs = [(expert.moments[layer], _matrix(expert, layer)) for expert in experts]
        whole = sum(moment @ change for moment, change in pairs)
        diagonal = sum(moment.diagonal()[:, None] * change for moment, change in pairs)
        layers[layer] = sum(moment for moment, _ in pairs), whole, diagonal
    for alpha, damping in product((0.5, 0.8, 0.95, 1.0), (1e-4, 1e-2, 1e-1)):
        merged = {}
        for layer, (moment, whole, diagonal) in layers.items():
            system = alpha * moment
            system.diagonal().copy_(moment.diagonal() + damping * moment.diagonal().mean())
            solved = torch.cholesky_solve(
                diagonal.lerp(whole, alpha), torch.linalg.cholesky(system)
            )
            if f"{layer}.bias" in experts[0].change:
                solved, merged[f"{layer}.bias"] = solved[:-1], solved[-1]
            merged[f"{layer}.weight"] = solved if experts[0].inputs_first else solved.T
        yield {"alpha": alpha, "damping": damping}, merged


RIVALS = {
    "average": average,
    "task arithmetic": task_arithmetic,
    "TIES": ties,
    "diagonal Fisher": diagonal_fisher,
    "RegMean": regmean,
}


def tuned(
    candidates: Candidates,
    validation: Callable[[Weights], float],
    test: Callable[[Weights], object],
) -> dict:
    """The test result of the candidate with the least validation loss, and what was tried."""
    tried, best = [], None
    for settings, change in candidates:
        tried.append({"settings": settings, "validation": validation(change)})
        if best is None or tried[-1]["validation"] < best[0]["validation"]:
            best = tried[-1], change
    return {"settings": best[0]["settings"], "test": test(best[1]), "tried": tried}


def input_moments(layers: dict[str, nn.Module], run: Callable[[], object], bias: bool) -> Weights:
    """What RegMean needs of the inputs that the layers get during `run`."""
    sums, counts = dict.fromkeys(layers, 0), dict.fromkeys(layers, 0)

    def add(name: str, inputs: Tensor) -> None:
        rows = F.pad(inputs.flatten(0, -2), (0, int(bias)), value=1)
        sums[name] += rows.T @ rows
        counts[name] += len(rows)

    hooks = [
        layer.register_forward_pre_hook(lambda _, inputs, name=name: add(name, inputs[0]))
        for name, layer in layers.items()
    ]
    with torch.no_grad():
        run()
    for hook in hooks:
        hook.remove()
    return {name: sums[name] / counts[name] for name in layers}


def _sum(experts: list[Expert]) -> Weights:
    return {name: sum(expert.change[name] for expert in experts) for name in experts[0].change}


def _times(scale: float, weights: Weights) -> Weights:
    return {name: scale * values for name, values in weights.items()}


def _least_kept(change: Weights, density: float) -> Tensor:
    sizes = torch.cat([values.flatten() for values in change.values()]).abs_()
    return sizes.kthvalue(max(1, round((1 - density) * len(sizes)))).values


def _matrix(expert: Expert, layer: str) -> Tensor:
    weight, bias = expert.change[f"{layer}.weight"], expert.change.get(f"{layer}.bias")
    weight = weight if expert.inputs_first else weight.T
    return weight if bias is None else torch.cat([weight, bias[None]])
