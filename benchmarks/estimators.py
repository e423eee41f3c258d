"""Each estimator's cost in gradient passes, and Kronecker factors beside curvlinops.

pip install --no-deps curvlinops-for-pytorch backpack-for-pytorch einops unfoldNd einconv
"""

from functools import partial
from importlib.util import find_spec

import torch
from timing import dense_workload, gradient_pass, in_batches, parse, ratios, resnet_workload
from torch import nn

import limpet

ESTIMATORS = [
    limpet.DiagonalFisher(),
    limpet.DiagonalFisher(max_examples=500),
    limpet.DiagonalFisher("sample"),
    limpet.DiagonalFisher("empirical"),
    limpet.DiagonalFisher("batched"),
    limpet.MemoryAware(),
    limpet.HessianFree(),
    limpet.HessianFree("eigenvector", max_examples=1000, tolerance=1e-2),
    limpet.KroneckerFisher(),
    limpet.KroneckerFisher("sample"),
]


def costs(device: torch.device, rounds: int) -> None:
    model, data = dense_workload(10, 12_000, device)
    batches = in_batches(data, 2048)
    gradient_pass(model, batches)()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.0)
    optimizer.step()
    measure = partial(limpet.importance, model, batches, optimizer=optimizer)
    work = {repr(estimator): partial(measure, estimator) for estimator in ESTIMATORS}
    print("\n784-400-400, 10 classes, 12,000 examples in batches of 2,048, in gradient passes")
    for name, passes in ratios(gradient_pass(model, batches), work, rounds).items():
        print(f"  {passes:6.2f}  {name}")


def beside_curvlinops(
    workload, examples: int, size: int, device: torch.device, rounds: int
) -> None:
    if not find_spec("curvlinops"):
        print("curvlinops is not installed, and is left out.")
        return
    from curvlinops import KFACLinearOperator

    model, data = workload(10, examples, device)
    batches = in_batches(data, size)
    layers = {n: m for n, m in model.named_modules() if isinstance(m, nn.Linear | nn.Conv2d)}
    names = [
        f"{name}.{own}" for name, layer in layers.items() for own, _ in layer.named_parameters()
    ]
    parameters = [model.get_parameter(name) for name in names]

    def theirs() -> KFACLinearOperator:
        operator = KFACLinearOperator(
            model,
            nn.CrossEntropyLoss(),
            parameters,
            batches,
            check_deterministic=False,
            fisher_type="type-2",
            num_per_example_loss_terms=1,
            separate_weight_and_bias=False,
            num_data=examples,
        )
        operator.compute_kronecker_factors()
        return operator

    def ours() -> limpet.Penalty:
        penalty = limpet.Penalty(model, limpet.KroneckerFisher(), strength=1.0, parameters=names)
        penalty.consolidate(batches)
        return penalty

    passes = ratios(gradient_pass(model, batches), {"limpet": ours, "curvlinops": theirs}, rounds)

    operator, penalty = theirs(), ours()
    step = [0.1 * torch.randn(parameter.shape, device=device) for parameter in parameters]
    expected = torch.cat([part.reshape(-1) for part in operator @ step])
    model.zero_grad()
    for parameter, change in zip(parameters, step, strict=True):
        parameter.data += change
    penalty.backward()
    actual = torch.cat([parameter.grad.reshape(-1) for parameter in parameters])
    gap = float((actual - expected).norm() / expected.norm())
    print(
        f"\nExact Kronecker factors, {workload.__name__}, 10 classes (products differ by {gap:.0e})"
    )
    for name, cost in passes.items():
        print(f"  {name:11}{cost:6.2f} passes")


if __name__ == "__main__":
    parts = {
        "costs": costs,
        "curvlinops-dense": partial(beside_curvlinops, dense_workload, 12_000, 2048),
        "curvlinops-resnet": partial(beside_curvlinops, resnet_workload, 64, 32),
    }
    arguments = parse(__doc__, parts)
    for part in arguments.only:
        parts[part](arguments.device, arguments.rounds)
