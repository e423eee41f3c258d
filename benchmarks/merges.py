"""Ways to merge Kronecker terms: their time, and how well they follow the true sum.

The factors are those of the first layer of a network that learns 50 permuted tasks of digits.
The steps that judge a merge are the ones that the network really took between tasks.
"""

from collections.abc import Iterator
from statistics import fmean

import torch
from sklearn.datasets import load_digits
from timing import parse, seconds
from torch import Tensor
from torch.nn import functional as F

import limpet
from limpet.lab.networks.built_in import mlp
from limpet.terms import Kronecker

TASKS = 50
Term = tuple[Tensor, Tensor]


def partial_traces(outputs: Tensor, inputs: Tensor) -> Term:
    shapes = {"weight": (outputs.shape[1], inputs.shape[1])}
    old, new = (
        Kronecker(shapes, g[None], a[None], merges=True, keeps_sum=False)
        for g, a in zip(outputs, inputs, strict=True)
    )
    merged = old.absorb(new)
    return merged.output_factor[0], merged.input_factor[0]


def _alternating(outputs: Tensor, inputs: Tensor, weights) -> Term:
    """Fit each factor in turn, as a weighted sum of the terms', with the other held still."""
    merged_outputs = outputs.sum(0)
    for _ in range(5):
        merged_inputs = torch.einsum("t,tij->ij", weights(merged_outputs, outputs), inputs)
        merged_outputs = torch.einsum("t,tij->ij", weights(merged_inputs, inputs), outputs)
    return merged_outputs, merged_inputs


def nearest_in_frobenius_norm(outputs: Tensor, inputs: Tensor) -> Term:
    def weights(merged: Tensor, terms: Tensor) -> Tensor:
        return (terms * merged).sum((1, 2)) / merged.square().sum()

    return _alternating(outputs, inputs, weights)


def nearest_in_kl_divergence(outputs: Tensor, inputs: Tensor) -> Term:
    def weights(merged: Tensor, terms: Tensor) -> Tensor:
        damping = 1e-3 * merged.diagonal().mean() * torch.eye(len(merged))
        inverse = torch.linalg.inv(merged + damping)
        return (terms * inverse).sum((1, 2)) / (merged * inverse).sum()

    return _alternating(outputs, inputs, weights)


def learn() -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """The first layer's G, A and weights after each task."""
    pixels, digits = load_digits(return_X_y=True)
    images, labels = torch.tensor(pixels / 16).float(), torch.tensor(digits)
    model = mlp(64, (100,), 10)
    holding = limpet.Penalty(model, limpet.KroneckerFisher(), strength=3.0)
    for _ in range(TASKS):
        inputs = images[:, torch.randperm(64)]
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
        for rows in torch.randint(len(labels), (60, 128)):
            optimizer.zero_grad()
            F.cross_entropy(model(inputs[rows]), labels[rows]).backward()
            holding.backward()
            optimizer.step()
        holding.consolidate([inputs])
        first = holding.terms()[0].shapes
        term = [each for each in holding.terms() if each.shapes == first][-1]
        weights = term.to_matrix(model.state_dict())[0].clone()
        yield term.output_factor[0], term.input_factor[0], weights


if __name__ == "__main__":
    parse(__doc__, [])
    outputs, inputs, weights = map(torch.stack, zip(*learn(), strict=True))
    steps = weights.diff(dim=0)

    def form(term: Term, step: Tensor) -> Tensor:
        return (term[0] @ step @ term[1] * step).sum()

    for way in (partial_traces, nearest_in_frobenius_norm, nearest_in_kl_divergence):
        merged, excess = (outputs[0], inputs[0]), []
        for task in range(1, TASKS - 1):
            pair = torch.stack([merged[0], outputs[task]]), torch.stack([merged[1], inputs[task]])
            merged = way(*pair)
            true = form((outputs[: task + 1], inputs[: task + 1]), steps[task])
            excess.append(float(form(merged, steps[task]) / true))
        time = min(seconds(lambda way=way, pair=pair: way(*pair)) for _ in range(20))
        baseline = min(seconds(lambda pair=pair: partial_traces(*pair)) for _ in range(20))
        print(
            f"  {way.__name__:26} {fmean(excess):.2f} × the true form; time × {time / baseline:.0f}"
        )
