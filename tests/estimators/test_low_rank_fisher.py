"""`KroneckerFisher(rank=)`, against its definition and against the dense factors."""

import copy
import pickle

import pytest
import torch
from torch import distributed, nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import limpet
from limpet import KroneckerFisher
from limpet.errors import ArgumentError, MismatchError, NotFiniteError
from limpet.extend import check_estimator
from limpet.gradients import kronecker_sums
from limpet.integrations.peft import lora_adapters
from tests import zoo
from tests.helpers import Counted, Net, assert_same, data, mlp, shake, treatments, value
from tests.integrations.test_peft import adapted, gradients, language_model, train_a_little
from tests.processes import in_two_processes

GAUSSIAN = {"likelihood": limpet.Gaussian()}


def cut(matrix, rank):
    root = matrix.diagonal().sqrt()
    values, vectors = torch.linalg.eigh((matrix / root.outer(root)).nan_to_num(0))
    leading = (vectors[:, -rank:] * values[-rank:]) @ vectors[:, -rank:].T * root.outer(root)
    return leading + (matrix - leading).diagonal().diag()


def held_input_factor(x, rank, bias=True, **options):
    """Under a Gaussian, one output has G = 1, so the penalty's Hessian is A."""
    model = nn.Linear(x.shape[1], 1, bias=bias, dtype=x.dtype)
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    penalty = limpet.Penalty(model, KroneckerFisher(rank=rank), strength=1.0)
    penalty.consolidate(x.split(100), **GAUSSIAN, **options)
    parts = {key.rpartition("/")[2]: part for key, part in penalty.state_dict().items()}
    columns = parts["input_columns"][0]
    return columns @ columns.T + parts["input_rest"][0].diag()


def wide_inputs(examples=900, width=600):
    """Four strong directions and noise, in features of very different sizes."""
    generator = torch.Generator().manual_seed(0)
    a, b, noise, sizes = (
        torch.randn(shape, generator=generator)
        for shape in [(examples, 4), (4, width), (examples, width), (width,)]
    )
    return (a @ b + noise) * (2 * sizes).exp()


def assert_near_the_cut(actual, x, rank):
    whole = x.double().T @ x.double() / len(x)
    scale = whole.diagonal().rsqrt().outer(whole.diagonal().rsqrt())
    torch.testing.assert_close(actual.diagonal().double(), whole.diagonal(), rtol=1e-5, atol=0)
    expected = cut(whole, rank) * scale
    assert (actual * scale - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("merge", [False, True])
def test_the_contract_of_an_estimator(merge):
    check_estimator(KroneckerFisher(rank=2, merge=merge))


def test_a_factor_is_the_defined_one():
    x = torch.randn(20, 6).double() * torch.tensor([1e-3, 1, 0, 5, 1e3, 2]) + torch.eye(6)[1]
    padded = F.pad(x, (0, 1), value=1)
    torch.testing.assert_close(held_input_factor(x, 2), cut(padded.T @ padded / 20, 2))


@pytest.mark.parametrize("order", ["shuffled", "one direction comes last"])
def test_a_sketch_of_a_wide_side_is_near_the_defined_factor(order):
    x = wide_inputs()
    if order != "shuffled":
        x[-200:] += torch.randn(200, 1) * x.std(0) * 2
    rank = 4 if order == "shuffled" else 5
    assert_near_the_cut(held_input_factor(x, rank, bias=False), x, rank)


def test_a_sketch_of_fewer_vectors_than_the_rank_is_exact():
    x = wide_inputs(3).double()
    padded = F.pad(x, (0, 1), value=1)
    torch.testing.assert_close(held_input_factor(x, 4), padded.T @ padded / 3)


def test_a_sketch_finds_a_direction_that_is_orthogonal_to_all_before_it():
    x = wide_inputs()
    x[:700, 300:], x[700:, :300] = 0, 0
    assert_near_the_cut(held_input_factor(x, 8, bias=False), x, 8)


@pytest.mark.parametrize("seed", range(3))
def test_a_wide_layer_whose_gradients_are_mostly_zero(seed):
    """As in a classifier that reads the first token: float32 `eigh` fails on such rows."""
    torch.manual_seed(seed)
    layers = {"table": nn.Embedding(24, 8), "wide": nn.Linear(8, 600), "head": nn.Linear(600, 2)}
    model = Net(lambda m, x: m.head(m.wide(m.table(x))[:, 0].tanh()), **layers)
    loader = list(torch.randint(24, (3, 8, 14)))
    low, dense = (limpet.Penalty(model, KroneckerFisher(rank=r), strength=1.0) for r in (32, None))
    for penalty in (low, dense):
        penalty.consolidate(loader)
    shake(model)
    assert low.shares() == pytest.approx(dense.shares(), rel=1e-3, abs=1e-4)  # G has rank 24


def test_the_eigendecompositions_do_not_grow_with_the_data():
    counts = []
    for examples in (300, 900):
        with Counted() as counted:
            held_input_factor(wide_inputs(examples), 4)
        counts.append(counted.calls["_linalg_eigh"])
    assert counts == [2, 2]  # one for each side


def sketch_of_a_shard(rank):
    shard = wide_inputs().tensor_split([250])[rank]
    return held_input_factor(shard, 4, bias=False, group=distributed.group.WORLD)


def test_processes_join_their_sketches(tmp_path):
    first, second = in_two_processes(sketch_of_a_shard, tmp_path)
    assert torch.equal(first, second)
    assert_near_the_cut(first, wide_inputs(), 4)


class Largest(TorchDispatchMode):
    entries = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        sizes = (leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))
        self.entries = max([self.entries, *sizes])
        return result


def test_no_side_is_too_wide_and_nothing_is_square_in_it():
    width = kronecker_sums.WIDEST_SIDE + 8
    model, loader = mlp(3, width, 2, dtype=torch.float32), torch.randn(300, 3).split(50)
    penalty = limpet.Penalty(model, KroneckerFisher(rank=2, merge=True), strength=1.0)
    with Largest() as largest:
        for _ in range(2):
            penalty.consolidate(loader)
            shake(model, 0.01)
        penalty.backward()
        penalty.precondition(0.1)
    assert width < largest.entries <= 200 * width
    assert "diagonal Fisher, since" not in penalty.describe()


@pytest.mark.parametrize("name", ["layer norm", "embedding", "transposed 2d"])
def test_the_diagonal_is_that_of_the_dense_factors(name):
    builder, kind = zoo.MODELS[name]
    model, loader = builder().double(), [zoo.inputs(kind, 5, torch.float64)]
    low, dense = (limpet.importance(model, loader, KroneckerFisher(rank=r)) for r in (1, None))
    assert_same(low, dense)
    assert "of rank 1" in treatments(model, loader, KroneckerFisher(rank=1))["head.weight"]


def grouped_network():
    layers = nn.Conv2d(4, 6, 2, groups=2), nn.Tanh(), nn.Flatten(), nn.Linear(24, 3)
    return nn.Sequential(*layers).double()


@pytest.mark.parametrize(
    ("merge", "anchors"), [(False, "latest"), (False, "each"), (True, "latest")]
)
def test_at_full_rank_it_is_the_dense_penalty(merge, anchors, tmp_path):
    model = grouped_network()

    def penalty(rank):
        fisher = KroneckerFisher(merge=merge, rank=rank)
        return limpet.Penalty(model, fisher, strength=2.0, decay=0.7, anchors=anchors)

    dense, low = penalty(None), penalty(25)

    def compare():
        assert value(low) == pytest.approx(value(dense))
        assert_same(gradients(model, low.backward), gradients(model, dense.backward))
        turned = [
            gradients(model, lambda p=p: (dense.backward(), p.precondition(0.01)))
            for p in (low, dense)
        ]
        assert_same(*turned)

    for _ in range(3):
        loader = [torch.randn(9, 4, 3, 3).double()]
        for each in (dense, low):
            each.consolidate(loader)
        shake(model)
        compare()
    low.save(tmp_path / "low")
    (low := penalty(25)).load(tmp_path / "low")
    compare()
    model[0].bias.requires_grad_(False)
    compare()
    model[3] = nn.Linear(26, 4).double()
    compare()
    for each in (dense, low):
        each.release("3.bias")
    compare()


def test_merged_terms_do_not_grow_and_keep_the_trace():
    model = mlp(6, 7, 5)
    merged, apart = (
        limpet.Penalty(model, KroneckerFisher(rank=2, merge=merge), strength=1.0)
        for merge in (True, False)
    )
    sizes = []
    for _ in range(4):
        loader = [data(20, 6)]
        merged.consolidate(loader)
        apart.consolidate(loader)
        sizes.append(merged.state_bytes)
    assert sizes[1] == sizes[3] < apart.state_bytes
    traces = [sum(map(torch.sum, penalty.importance().values())) for penalty in (merged, apart)]
    torch.testing.assert_close(*traces)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_adapters_need_no_copy_of_the_base(monkeypatch):
    plain, targets, batch = language_model()
    model = adapted(plain, targets)
    train_a_little(model)
    dense, full, low = penalties = [
        limpet.Penalty(model, KroneckerFisher(rank=rank), strength=2.0, adapters=lora_adapters)
        for rank in (None, 500, 1)
    ]
    for penalty in penalties:
        penalty.consolidate([batch])
    train_a_little(model)
    expected = gradients(model, dense.backward)
    for method in ("dense", "add_to"):
        monkeypatch.delattr(f"limpet.weights.changes.Thin.{method}")
    assert_same(gradients(model, full.backward), expected)
    weights = {model.get_parameter(name).shape for name in low.importance()}
    assert not any(getattr(part, "shape", ()) in weights for part in low.state_dict().values())


@pytest.mark.parametrize("width", [4, 600])
def test_an_overflow_is_named(width):
    with pytest.raises(NotFiniteError, match="'weight'"):
        held_input_factor(torch.full((200, width), 1e30), 2)


@pytest.mark.parametrize("rank", [0, -1, 2.5, True, "8"])
def test_a_bad_rank_is_refused(rank):
    with pytest.raises(ArgumentError, match="`rank`"):
        KroneckerFisher(rank=rank)


def test_a_state_of_another_rank_is_refused():
    model = mlp()
    low, dense = (limpet.Penalty(model, KroneckerFisher(rank=r), strength=1.0) for r in (2, None))
    for saved, loading in [(low, dense), (dense, low)]:
        saved.consolidate([data()])
        with pytest.raises(MismatchError, match="rank"):
            loading.load_state_dict(saved.state_dict())


def test_a_penalty_can_be_copied_after_a_step():
    model = mlp()
    penalty = limpet.Penalty(model, KroneckerFisher(rank=2), strength=1.0)
    penalty.consolidate([data()])
    shake(model)
    penalty.backward()
    penalty.precondition(0.1)
    for twin in (copy.deepcopy(penalty), pickle.loads(pickle.dumps(penalty))):
        assert value(twin) == value(penalty) > 0
