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
        (["cat", "Dog", "dog"], r"\[\['Dog', 'dog'\]\] differ only"),
        (["1", "1.0", "2"], r"\[\['1', '1.0'\]\] differ only"),
        (["", "None", "cat", "nan"], r"\['', 'None', 'nan'\] look like missing"),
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
def test_numbers_in_labels_are_ordered_by_value(ordered):
    (data,) = with_labels(ordered).load()
    assert data.names == tuple(ordered)
    assert np.array_equal(data.train_labels, data.train_inputs[:, 0] % len(ordered))


def test_text_order_is_an_option():
    assert with_labels(["10", "2"], class_order="text").load()[0].names == ("10", "2")


def test_space_around_a_label_makes_no_class_of_its_own():
    with pytest.warns(UserWarning, match=r"around labels such as \['cat '\] is removed"):
        data = with_labels(["cat", "cat ", "dog"])
    assert data.digest == with_labels(["cat", "cat", "dog"]).digest
