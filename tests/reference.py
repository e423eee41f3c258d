"""The brute-force reference: float64, plain autograd, one example and one outcome at a time.

It shares no code with the package. Outputs have the classes on their last axis.
"""

import copy
import itertools

import torch
from torch.nn import functional as F


def call_on_input(model, inputs):
    return model(inputs.clone())  # the model may write to its input


def prepare(model, inputs):
    model = copy.deepcopy(model).double().eval()
    return model, inputs.double() if inputs.is_floating_point() else inputs


def gradient(model, scalar):
    """By name. It uses `.backward`, which alone passes through reentrant checkpoints."""
    model.zero_grad()
    scalar.backward()
    return {
        name: torch.zeros_like(p) if p.grad is None else p.grad.to_dense().clone()
        for name, p in model.named_parameters()
        if p.requires_grad
    }


def log_likelihood(outputs, targets, likelihood):
    """Of one example, summed over all that is predicted for it."""
    if likelihood == "categorical":
        logits = outputs.reshape(-1, outputs.shape[-1])
        return -F.cross_entropy(logits, targets.reshape(-1), reduction="sum")
    targets = targets.double().reshape(outputs.shape)
    if likelihood == "bernoulli":
        return -F.binary_cross_entropy_with_logits(outputs, targets, reduction="sum")
    return -(outputs - targets).square().sum() / 2


def outcomes(outputs, targets, likelihood):
    """(probability, function giving the log-probability) of each outcome of each prediction.

    Predictions are independent given x and their scores have mean zero, so cross terms vanish.
    """
    if likelihood == "categorical":
        rows = outputs.reshape(-1, outputs.shape[-1])
        for row, label in itertools.product(*map(range, rows.shape)):
            if targets is None or targets.reshape(-1)[row] != -100:
                yield (
                    rows[row].softmax(0)[label],
                    lambda o, r=row, c=label: o.reshape(rows.shape)[r].log_softmax(0)[c],
                )
        return
    for index, value in enumerate(outputs.reshape(-1)):
        for sign in (1, -1):
            if likelihood == "bernoulli":
                yield (
                    (sign * value).sigmoid(),
                    lambda o, i=index, s=sign: F.logsigmoid(s * o.reshape(-1)[i]),
                )
            else:  # targets one deviation to either side have the normal's second moment
                yield 0.5, lambda o, i=index, y=value + sign: -((o.reshape(-1)[i] - y) ** 2) / 2


def weighted_gradients(model, x, y, kind, likelihood, call):
    """(weight, gradient) pairs of one example, whose weighted squares sum to its Fisher."""
    if kind == "empirical":
        yield 1.0, gradient(model, log_likelihood(call(model, x), y, likelihood))
        return
    for probability, log_probability in outcomes(call(model, x).detach(), y, likelihood):
        yield probability, gradient(model, log_probability(call(model, x)))


def examples(inputs, targets):
    for n in range(len(inputs)):
        yield inputs[n : n + 1].clone(), None if targets is None else targets[n : n + 1]


def mean(terms, count):
    total = {}
    for term in terms:
        total = {name: total.get(name, 0) + value for name, value in term.items()}
    return {name: value / count for name, value in total.items()}


def fisher(model, inputs, targets, kind="exact", likelihood="categorical", call=call_on_input):
    model, inputs = prepare(model, inputs)
    terms = (
        {name: weight * value**2 for name, value in gradients.items()}
        for x, y in examples(inputs, targets)
        for weight, gradients in weighted_gradients(model, x, y, kind, likelihood, call)
    )
    return mean(terms, len(inputs))


def batched_fisher(model, inputs, targets, size, reduction="mean", likelihood="categorical"):
    model, inputs = prepare(model, inputs)
    singles = [
        gradient(model, log_likelihood(model(x), y, likelihood))
        for x, y in examples(inputs, targets)
    ]
    groups = [singles[start : start + size] for start in range(0, len(singles), size)]
    totals = [mean(group, len(group) if reduction == "mean" else 1) for group in groups]
    return mean(({name: value**2 for name, value in t.items()} for t in totals), len(groups))


def memory_aware(model, inputs):
    model, inputs = prepare(model, inputs)
    gradients = (gradient(model, model(x).square().sum()) for x, _ in examples(inputs, None))
    return mean(({name: value.abs() for name, value in g.items()} for g in gradients), len(inputs))


def flatten(tensors):
    return torch.cat([tensor.detach().reshape(-1).double() for tensor in tensors])


def dense_fisher(model, inputs, targets, kind="exact", likelihood="categorical"):
    model, inputs = prepare(model, inputs)
    total = 0
    for x, y in examples(inputs, targets):
        for weight, gradients in weighted_gradients(model, x, y, kind, likelihood, call_on_input):
            vector = flatten(gradients.values())
            total = total + weight * vector.outer(vector)
    return total / len(inputs)


def dense_hessian(model, inputs, targets, likelihood="categorical"):
    """Of the mean loss, one row at a time."""
    model, inputs = prepare(model, inputs)
    parameters = list(model.parameters())
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        pairs = examples(inputs, targets)
        loss = -sum(log_likelihood(model(x), y, likelihood) for x, y in pairs) / len(inputs)
    first = torch.autograd.grad(loss, parameters, create_graph=True)
    entries = torch.cat([part.reshape(-1) for part in first])
    options = {"retain_graph": True, "materialize_grads": True}
    return torch.stack([flatten(torch.autograd.grad(e, parameters, **options)) for e in entries])
