"""A batch that cannot be cut is taken whole, and its outputs count the examples."""

from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence, pad_packed_sequence

import limpet
from limpet import DiagonalFisher, Gaussian
from tests.helpers import Net, coin, column, gaussian_fisher, times

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@dataclass(frozen=True, slots=True)
class Record:
    x: torch.Tensor


def groups(sizes):
    return torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))


def ones(size):
    return torch.ones(size, 1)


def pooled(rows, numbers):
    return rows.new_zeros(int(numbers.max()) + 1, 1).index_add(0, numbers, rows)


# How to make a batch whose examples have these sizes, and a model whose output is w · size.
FORMS = {
    "dataclass": (lambda sizes: Record(column(*sizes)), lambda w, b: w(b.x)),
    "strings": (lambda sizes: ["a" * n for n in sizes], lambda w, b: w(column(*map(len, b)))),
    "strings in a mapping": (
        lambda sizes: {"text": ["a" * n for n in sizes], "label": torch.tensor(sizes)},
        lambda w, b: w(column(*map(len, b["text"]))),
    ),
    "array": (np.array, lambda w, b: w(column(*b))),
    "sparse": (lambda sizes: column(*sizes).to_sparse(), lambda w, b: w(b.to_dense())),
    "packed sequence": (
        lambda sizes: pack_sequence([ones(n) for n in sizes], enforce_sorted=False),
        lambda w, b: w(pad_packed_sequence(b, batch_first=True)[0]).sum(1),
    ),
    "graph object": (
        lambda sizes: SimpleNamespace(x=ones(sum(sizes)), batch=groups(sizes)),
        lambda w, b: pooled(w(b.x), b.batch),
    ),
    "nodes and their graphs": (
        lambda sizes: (ones(sum(sizes)), groups(sizes)),
        lambda w, b: pooled(w(b[0]), b[1]),
    ),
    "patches and their counts": (
        lambda sizes: {"patches": ones(sum(sizes)), "counts": torch.tensor(sizes)},
        lambda w, b: pooled(w(b["patches"]), groups(b["counts"].tolist())),
    ),
    "boxes": (
        lambda sizes: (ones(len(sizes)), [{"boxes": ones(n)} for n in sizes]),
        lambda w, b: w(b[0] * torch.stack([each["boxes"].sum(0) for each in b[1]])),
    ),
    "a list of sequences": (
        lambda sizes: [ones(n)[None] for n in sizes],
        lambda w, b: torch.cat([w(each).sum(1) for each in b]),
    ),
    "a list of images": (
        lambda sizes: {"images": [ones(n) for n in sizes]},
        lambda w, b: torch.stack([w(each).sum(0) for each in b["images"]]),
    ),
    "time first": (
        lambda sizes: (torch.arange(4)[:, None] < torch.tensor(sizes)).float()[..., None],
        lambda w, b: w(b).sum(0),
    ),
}
SIZES = {"ragged": [[2, 3], [1, 4, 2]], "even at first": [[2, 2], [3, 3, 3], [1], [1, 3]]}


@pytest.mark.parametrize("sizes", SIZES)
@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_mean_over_its_examples(form, sizes):
    (make, call), sizes = FORMS[form], SIZES[sizes]
    options = {"forward": lambda model, batch: (call(model, batch), None)}
    expected = np.mean([size**2 for batch in sizes for size in batch])
    assert gaussian_fisher(times(), map(make, sizes), **options) == pytest.approx(expected)


def test_offsets_that_happen_to_be_as_many_as_the_words():
    bags, batch = torch.nn.EmbeddingBag(2, 1, mode="sum"), torch.tensor([[0, 0, 1], [0, 2, 3]])
    options = {"likelihood": Gaussian(), "forward": lambda model, batch: (model(*batch), None)}
    actual = limpet.importance(bags, [tuple(batch)], **options)
    assert actual["weight"].flatten().tolist() == pytest.approx([4 / 3, 1 / 3])


def test_what_a_model_sets_up_in_its_first_pass_is_set_up_once():
    def lazily(model, x):
        if not model.is_hooked:
            model.is_hooked = bool(model.w.register_forward_hook(lambda *call: 2 * call[2]))
        return model.w(x)

    model = Net(lazily, w=times(), spare=times(), is_hooked=False)
    assert gaussian_fisher(model, [column(1, 1, 1)], "w.weight") == pytest.approx(4)
    assert model(column(1)).item() == 2


def test_a_model_that_takes_the_object_needs_no_forward():
    model = Net(lambda m, record: m.w(record.x), w=times())
    assert gaussian_fisher(model, [Record(column(1, 2, 3))], "w.weight") == pytest.approx(14 / 3)


def test_max_examples_counts_the_examples_of_whole_batches():
    def squares(seed):
        return 2 * gaussian_fisher(
            times(),
            [Record(column(1, 2)), Record(column(4, 8))],
            estimator=DiagonalFisher(max_examples=2),
            forward=lambda model, record: (model(record.x), None),
            generator=torch.Generator().manual_seed(seed),
        )

    assert {round(squares(seed)) for seed in range(40)} == {5, 17, 65, 20, 68, 80}


def test_calibration_on_whole_batches():
    model = Net(lambda m, record: m.w(record.x), w=times())
    penalty = limpet.Penalty(model, limpet.Identity(), strength=1.0, calibrate=True)
    penalty.consolidate(iter([Record(column(1, 2)), Record(column(3))]), likelihood=Gaussian())
    assert penalty.importance()["w.weight"].item() == pytest.approx(14 / 3)


def test_a_model_that_assigns_to_its_batch_leaves_the_callers_alone():
    def twice(model, graph):
        graph.x = model.w(2 * graph.x)
        return graph.x

    graph = SimpleNamespace(x=column(1, 1))
    assert gaussian_fisher(Net(twice, w=times()), [graph] * 2, "w.weight") == pytest.approx(4)
    assert graph.x.tolist() == [[1], [1]]


class Keywords(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.a = coin()

    def forward(self, x, gain=1):
        return self.a(x * gain)


@pytest.mark.parametrize("model", [Keywords(), Net(lambda m, f: m.a(f["x"] * f["gain"]), a=coin())])
def test_a_mapping_beside_labels_goes_as_keywords_or_as_one_argument(model):
    loader = [({"x": ones(2), "gain": 2 * ones(2)}, torch.tensor([0, 1]))]
    actual = limpet.importance(model, loader, DiagonalFisher("empirical"))
    assert actual["a.weight"].flatten().tolist() == pytest.approx([1, 1])
