import pytest

from limpet.lab import resolve, run
from limpet.lab.records import Outcome, make_record

TRANSFER = ("backward_transfer", "forward_transfer", "pooled_accuracy")


def test_transfer_and_pooled_accuracy_by_hand():
    outcome = Outcome(
        [[90, 20, 5], [70, 80, 40], [60, 84, 100]],
        untrained_accuracy=[50, 10, 12],
        test_examples=[1, 1, 8],
    )
    settings = resolve("permuted-digits", "none", tasks=3)
    record = make_record(settings, outcome, scenario="", classes=[], device="cpu", threads=1)
    expected = [(-30 + 4) / 2, (10 + 28) / 2, (60 + 84 + 800) / 10]
    assert [record[key] for key in TRANSFER] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("choices", "present"),
    [
        ({"tasks": 2}, [True, True, True]),
        ({"tasks": 2, "score_unseen": False}, [True, False, True]),
        ({"tasks": 1}, [False, False, True]),
    ],
)
def test_a_score_without_its_cells_is_null(choices, present):
    record = run(resolve("permuted-digits", "none", steps=1, hidden=8, **choices))
    assert [record[key] is not None for key in TRANSFER] == present
