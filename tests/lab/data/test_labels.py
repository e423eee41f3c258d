import numpy as np
import pytest

from limpet.lab import OwnData

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def with_labels(labels, **options):
    arrays = {"x": np.arange(5.0 * len(labels)), "y": np.array(labels * 5)}
    return OwnData(arrays, permute=True, **options)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["cat ", "dog"], r"\['cat '\] have space"),
        (["cat", "Dog", "dog"], r"\[\['Dog', 'dog'\]\] differ only"),
        (["1", "1.0", "2"], r"\[\['1', '1.0'\]\] differ only"),
        (["", "None", "cat", "nan"], r"\['', 'None', 'nan'\] look like missing"),
        (["10", "2"], "'10' comes before '2'.*class_order"),
        (["task10", "task2"], "'task10' comes before 'task2'"),
    ],
)
def test_doubtful_labels_are_named_and_stay_as_they_are(labels, message):
    with pytest.warns(UserWarning, match=message):
        data = with_labels(labels)
    assert data.load()[0].names == tuple(sorted(labels))


@pytest.mark.parametrize(
    "labels", [["Zebra", "ant", "none", "a b", "a-1", "a1"], ["01", "02", "10"], [10, 2, -1]]
)
def test_sound_labels_get_no_warning(labels):
    assert with_labels(labels).digest == with_labels(labels, class_order="natural").digest


@pytest.mark.parametrize(
    "ordered", [["-2", "-1", "0.25", "0.5", "2", "10"], ["a", "a2", "a2b3", "a2b10", "a10", "b1"]]
)
def test_natural_order_is_an_option(ordered):
    (data,) = with_labels(ordered, class_order="natural").load()
    assert data.names == tuple(ordered)
    assert np.array_equal(data.train_labels, data.train_inputs[:, 0] % len(ordered))


def test_the_digest_of_doubtful_labels_is_that_of_stored_runs():
    labels = ["cat ", "Dog", "dog", "", "nan", "10", "2"]
    stored = "5a4c477aa1057686be6a9ac2107768ae1c8054a8b575d644487e3d29452b8aef"
    with pytest.warns(UserWarning, match="The labels|The classes"):
        assert with_labels(labels).digest == stored
    assert with_labels(["10", "2"], class_order="text").load()[0].names == ("10", "2")
