import pytest

from limpet.lab import resolve, run
from limpet.lab.records import Outcome, make_record, matrix_scores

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


def test_forgetting_from_the_peak_by_hand():
    scores = matrix_scores([[70, 99, 0], [90, 80, 0], [60, 84, 100]])
    assert (scores["peak_forgetting"], scores["forgetting"]) == ((30 - 4) / 2, (10 - 4) / 2)


def test_joint_training_counts_the_data_of_the_earlier_tasks():
    record = run(resolve("permuted-digits", "joint", tasks=3, steps=1, hidden=8))
    assert record["state_bytes"] == 2 * (1797 - 359) * (64 * 4 + 8)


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
