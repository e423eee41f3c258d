"""Testing an estimator as a penalty will use it."""

from collections.abc import Iterable
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from limpet.checks.terms import check_term
from limpet.data.batches import Batch
from limpet.errors import BadValueError, ExtensionError
from limpet.estimators.base import Estimator, require_estimator
from limpet.estimators.measuring import importance
from limpet.penalty import Penalty


def check_estimator(
    estimator: Estimator,
    model: nn.Module | None = None,
    batches: Iterable[Batch] | None = None,
    *,
    depends_on_batches: bool = False,
    **options: Any,
) -> None:
    """Raise an `ExtensionError` that says how, if an estimator breaks its contract.

    Its terms must pass `check_term`. It must leave weights and gradients alone, draw from
    `task.generator` only, and give the same curvature however the examples are batched. A penalty
    with it must have the gradient of its value, and the same value once saved and loaded.

    Args:
        estimator: The one to test.
        model: By default, a small classifier in float64. Yours is copied first.
        batches: Those of your model.
        depends_on_batches: Do not compare batch sizes, which is done on the default model alone.
        options: The keywords of `Penalty.consolidate`, such as `likelihood`.

    Example:
        >>> from limpet.extend import check_estimator
        >>> check_estimator(limpet.DiagonalFisher("sample"))
    """
    require_estimator(estimator)
    if (model is None) != (batches is None):
        raise BadValueError("Give `check_estimator` both `model` and `batches`, or neither.")
    regrouped = None
    if model is None or batches is None:
        model, optimizer, (x, y) = _trained_classifier()
        batches, regrouped = [(x, y)], list(zip(x.split(5), y.split(5), strict=True))
        options = {"optimizer": optimizer} | options
    # Copied together, so that an optimizer refers to the copied model.
    model, options["optimizer"] = deepcopy((model, options.get("optimizer")))
    batches = list(batches)

    def require(condition: object, problem: str) -> None:
        if not condition:
            raise ExtensionError(f"The estimator {type(estimator).__name__} {problem}.")

    def diagonal(batches: Iterable[Batch]) -> Tensor:
        return _flat(importance(model, batches, estimator, **options | _seeded()).values())

    require(isinstance(estimator.describe(), str), "must `describe` itself in a string")
    before = _weights_and_gradients(model)
    penalty, loaded = (Penalty(model, estimator, strength=2.0) for _ in range(2))
    penalty.consolidate(batches, **options | _seeded())
    for term in penalty.terms():
        check_term(term)
    require(
        torch.equal(_weights_and_gradients(model), before),
        "changed the model's `.grad`. Use `example_gradients` or `torch.autograd.grad`",
    )
    first = diagonal(batches)
    with torch.random.fork_rng():
        torch.manual_seed(int(torch.randint(2**31, ())) + 1)
        again = diagonal(batches)
    require(
        _close(again, first),
        "gave two results for one generator. Draw from `task.generator` alone, and keep no state",
    )
    require(
        regrouped is None or depends_on_batches or _close(diagonal(regrouped), first),
        "gave another result for other batch sizes. Divide sums by the number of examples, or if "
        "that is meant, pass `depends_on_batches=True`",
    )

    penalty.consolidate(batches, **options | _seeded())
    loaded.load_state_dict(penalty.state_dict())
    trainable, generator = [p for p in model.parameters() if p.requires_grad], torch.Generator()
    for parameter in trainable:
        parameter.grad = torch.zeros_like(parameter)
        noise = torch.randn(parameter.shape, generator=generator, device="cpu")
        parameter.detach().add_(noise.to(parameter), alpha=0.1)
    require(_close(loaded(), penalty()), "gives a penalty that changes when it is saved and loaded")
    penalty.backward()
    gradients = torch.autograd.grad(penalty(), trainable, create_graph=True, materialize_grads=True)
    require(
        _close(_flat(p.grad for p in trainable), _flat(gradients)),
        "gives a penalty whose `backward` is not the gradient of its value",
    )


def _trained_classifier() -> tuple[nn.Module, torch.optim.Optimizer, tuple[Tensor, Tensor]]:
    with torch.random.fork_rng(), torch.enable_grad():
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(5, 4), nn.LayerNorm(4), nn.Tanh(), nn.Linear(4, 3)).double()
        x, y = torch.randn(12, 5, dtype=torch.float64), torch.randint(3, (12,))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        for _ in range(3):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x), y).backward()
            optimizer.step()
    return model, optimizer, (x, y)


def _seeded() -> dict[str, Any]:
    return {"generator": torch.Generator().manual_seed(0)}


def _weights_and_gradients(model: nn.Module) -> Tensor:
    return _flat(tensor for p in model.parameters() for tensor in (p, p.grad))


def _flat(tensors: Iterable[Tensor | None]) -> Tensor:
    return torch.cat([t.detach().flatten().cpu().double() for t in tensors if t is not None])


def _close(found: Tensor, right: Tensor) -> bool:
    return bool(torch.dist(found, right) <= 1e-3 * right.norm())
