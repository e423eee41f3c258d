"""`merge=True` keeps the one product that has both partial traces of the tasks' sum."""

import pytest
import torch

import limpet


def factors(model, inputs):
    """G and A of a linear layer under a softmax, with the bias as the last input."""
    p = model(inputs).softmax(1).detach()
    a = torch.cat([inputs, torch.ones(len(inputs), 1)], 1)
    return (p.sum(0).diag() - p.T @ p) / len(p), a.T @ a / len(a)


def matrix(model):
    return torch.cat([model.weight, model.bias[:, None]], 1).detach()


@pytest.mark.parametrize("decay", [1.0, 0.5])
@pytest.mark.parametrize("tasks", [2, 3])
def test_terms_that_share_no_factor_merge_by_the_formula(tasks, decay):
    model = torch.nn.Linear(4, 3).double()
    penalty = limpet.Penalty(model, limpet.KroneckerFisher(merge=True), strength=2.0, decay=decay)
    terms = []
    for number in range(tasks):
        torch.nn.init.normal_(model.weight, std=0.2 + number)
        inputs = torch.randn(9, 4, dtype=torch.float64) * (1 + number) + number
        penalty.consolidate([inputs])
        terms = [(decay * g, a) for g, a in terms] + [factors(model, inputs)]
    anchor = matrix(model)
    torch.nn.init.normal_(model.weight)
    torch.nn.init.normal_(model.bias)
    change = matrix(model) - anchor

    merged_a = sum(g.trace() * a for g, a in terms)
    merged_g = sum(a.trace() * g for g, a in terms) / sum(a.trace() * g.trace() for g, a in terms)
    product = merged_g @ change @ merged_a
    assert not torch.allclose(product, sum(g @ change @ a for g, a in terms), rtol=0.01)
    torch.testing.assert_close(penalty().detach(), (change * product).sum())
    penalty.backward()
    gradient = torch.cat([model.weight.grad, model.bias.grad[:, None]], 1)
    torch.testing.assert_close(gradient, 2 * product)
