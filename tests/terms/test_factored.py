"""Kronecker and low-rank terms, against the matrices that they stand for."""

from dataclasses import replace

import pytest
import torch

from limpet.errors import ExtensionError, NotFiniteError
from limpet.extend import check_term
from limpet.terms import Kronecker, LowRank

SHAPES = {"weight": (6, 8), "bias": (6,)}


def low_rank(rank=2):
    sides = [(torch.randn(1, n, rank).double(), torch.rand(1, n).double() + 0.2) for n in (6, 9)]
    return LowRank(SHAPES, *sides[0], *sides[1])


def factors(term):
    sides = (term.output_columns, term.output_rest), (term.input_columns, term.input_rest)
    return [columns @ columns.mT + rest.diag_embed() for columns, rest in sides]


def matrix(function):
    """Of a linear function on the weight and the bias, with the bias as the last input."""
    rows = []
    for unit in torch.eye(54).double().view(54, 6, 9):
        result = function({"weight": unit[:, :8], "bias": unit[:, 8]})
        rows.append(torch.cat([result["weight"], result["bias"][:, None]], 1).flatten())
    return torch.stack(rows)


STRUCTURES = pytest.mark.parametrize(
    "like",
    [lambda term: term, lambda term: Kronecker(SHAPES, *factors(term))],
    ids=["low", "dense"],
)


@STRUCTURES
@pytest.mark.parametrize("amount", [0.0, 0.75, 1.0])
def test_shrinking_moves_the_output_factor_towards_its_mean(like, amount):
    (g,), (a,) = factors(term := low_rank())
    shrunk = (1 - amount) * g + amount * g.trace() / 6 * torch.eye(6).double()
    torch.testing.assert_close(matrix(like(term).shrunk(amount).multiply), torch.kron(shrunk, a))


@STRUCTURES
def test_the_contract_of_a_term(like):
    check_term(like(low_rank()))


@pytest.mark.parametrize("dense", [False, True])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
@pytest.mark.parametrize(
    "layout",
    [
        lambda weight: weight,
        lambda weight: weight.T.contiguous(),
        lambda weight: weight.view(6, 2, 2, 2),
        lambda weight: weight.view(6, 2, 2, 2).contiguous(memory_format=torch.channels_last),
    ],
    ids=["linear", "transposed", "convolution", "channels last"],
)
def test_adding_in_place(layout, dtype, dense):
    g, a = factors(term := low_rank())

    def by_name(matrix):
        return {"weight": layout(matrix[:, :8].contiguous()), "bias": matrix[:, 8].clone()}

    change, start = torch.randn(2, 6, 9).double()
    totals = by_name(start.to(dtype))
    shapes = {name: tuple(total.shape) for name, total in totals.items()}
    term = Kronecker(shapes, g, a) if dense else replace(term, shapes=shapes)
    term = replace(term, transposed=shapes["weight"] == (8, 6))
    term.add_product(by_name(change), 0.5, dict(totals))
    expected = start.to(dtype) + 0.5 * g[0] @ change @ a[0]
    torch.testing.assert_close(totals, by_name(expected.to(dtype)))


@STRUCTURES
def test_the_solver_of_one_term_is_its_inverse(like):
    (g,), (a,) = factors(term := low_rank())
    solve = like(term).solver([like(term)], 0.0)
    torch.testing.assert_close(matrix(solve), torch.kron(g, a).inverse())


@STRUCTURES
def test_the_solver_of_a_sum_is_definite_and_better_than_the_diagonal(like):
    terms = [like(low_rank(1)).shrunk(0.75) for _ in range(3)]
    total = sum(matrix(term.multiply) for term in terms) + 0.1 * torch.eye(54)
    rough = matrix(terms[0].solver(terms, 0.1))
    torch.testing.assert_close(rough, rough.T)

    def condition(inverse):
        root = torch.linalg.cholesky(inverse)
        return torch.linalg.cond(root.T @ total @ root)

    assert condition(rough) < condition(total.diagonal().reciprocal().diag()) / 3


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"input_rest": -torch.ones(1, 9)}, ExtensionError),
        ({"input_rest": torch.ones(1, 8)}, ExtensionError),
        ({"output_columns": torch.ones(1, 6, 2, dtype=torch.int64)}, ExtensionError),
        ({"sum_columns": torch.ones(1, 9, 2)}, ExtensionError),
        ({"merged_rank": 0}, ExtensionError),
        ({"output_columns": torch.full((1, 6, 2), torch.nan)}, NotFiniteError),
        ({"sum_scale": float("inf")}, NotFiniteError),
    ],
)
def test_an_unsound_term_is_refused(change, error):
    low_rank().check()
    with pytest.raises(error, match="'weight'"):
        replace(low_rank(), **change).check()
