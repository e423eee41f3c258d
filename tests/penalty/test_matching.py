"""The penalty follows a model that moves, grows or is wrapped."""

import copy

import pytest
import torch
from torch import nn

from limpet import Gaussian, Penalty
from tests import zoo
from tests.helpers import ESTIMATORS, Net, assert_same, consolidate, data, mlp, shake, value

pytestmark = pytest.mark.parametrize("name", ["exact", "kronecker", "merged"])


def moved_penalty(name, model, **options):
    penalty = Penalty(model, ESTIMATORS[name], strength=1.0, **options)
    for _ in range(2):
        consolidate(penalty, model, *data())
        shake(model)
    return penalty


def grow(old, new):
    for small, large in zip(old.parameters(), new.double().parameters(), strict=True):
        large.data[tuple(map(slice, small.shape))] = small.data
    return new


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-5), (torch.float16, 1e-2)])
def test_another_dtype(name, dtype, error):
    model = mlp()
    penalty = moved_penalty(name, model)
    before = value(penalty)
    model.to(dtype)
    penalty.backward()
    assert penalty().dtype == torch.float32
    assert value(penalty) == pytest.approx(before, rel=error)
    assert model[0].weight.grad.dtype == dtype


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_another_device(name):
    model = mlp()
    penalty = moved_penalty(name, model)
    before = value(penalty)
    model.cuda()
    assert penalty().is_cuda
    assert value(penalty) == pytest.approx(before)


def test_grown_layers_are_held_on_their_old_part(name):
    model = mlp()
    penalty = moved_penalty(name, model)
    before, importance = value(penalty), penalty.importance()
    model[0], model[2] = grow(model[0], nn.Linear(4, 7)), grow(model[2], nn.Linear(7, 5))
    assert value(penalty) == pytest.approx(before)
    penalty.backward()
    assert model[2].weight.grad[:3, :5].all()
    assert not model[2].weight.grad[3:].any()
    assert not model[2].weight.grad[:, 5:].any()
    torch.testing.assert_close(penalty.importance()["2.weight"][:3, :5], importance["2.weight"])
    consolidate(penalty, model, *data(classes=5))
    assert penalty.importance()["2.weight"].all()


@pytest.mark.parametrize("layer", ["convolution", "inputs first"])
def test_other_layers_grow_too(name, layer):
    def build(size):
        if layer == "convolution":
            return nn.Conv1d(size, size, size - 2)
        conv1d = zoo.Conv1D()
        conv1d.weight.data, conv1d.bias.data = torch.randn(size, size), torch.randn(size)
        return conv1d

    model = nn.Sequential(build(4)).double()
    penalty = Penalty(model, ESTIMATORS[name], strength=1.0)
    penalty.consolidate([torch.randn(5, 4, 4).double()], likelihood=Gaussian())
    shake(model)
    before = value(penalty)
    model[0] = grow(model[0], build(6))
    assert value(penalty) == pytest.approx(before)


@pytest.mark.parametrize("container", ["dict", "list"])
def test_a_head_added_ahead_of_older_ones(name, container):
    def last_head(m, x):
        return list(m.heads.children())[-1](m.body(x))

    old = nn.Linear(4, 3)
    heads = nn.ModuleDict({"old": old}) if container == "dict" else nn.ModuleList([old])
    model = Net(last_head, body=nn.Linear(4, 4), heads=heads).double()
    penalty = moved_penalty(name, model)
    before = value(penalty)
    new = nn.Linear(4, 3).double()
    if container == "dict":
        model.heads = nn.ModuleDict({"new": new, "old": old})
    else:
        model.heads.insert(0, new)
    penalty.backward()
    assert value(penalty) == pytest.approx(before)
    assert new.weight.grad is None
    assert old.weight.grad.any()


def test_an_old_head_stays_held_while_a_new_one_is_measured(name):
    model = nn.ModuleList([nn.Linear(4, 3), nn.Linear(4, 3)]).double()
    penalty = Penalty(model, ESTIMATORS[name], strength=1.0)
    penalty.consolidate([data()], forward=lambda m, batch: (m[0](batch[0]), batch[1]))
    first = penalty.importance()
    assert not first["1.weight"].any()
    shake(model)
    penalty.consolidate([data()], forward=lambda m, batch: (m[1](batch[0]), batch[1]))
    assert value(penalty) == 0
    assert torch.equal(penalty.importance()["0.weight"], first["0.weight"])


@pytest.mark.parametrize("head", [lambda: nn.Linear(5, 2).double(), nn.Identity])
@pytest.mark.parametrize("parameters", [None, ["0.weight", "0.bias", "2.weight", "2.bias"]])
def test_a_shrunken_or_missing_parameter_must_be_released(name, head, parameters):
    model = mlp()
    penalty = moved_penalty(name, model, parameters=parameters)
    model[2] = head()
    for use in (penalty, penalty.backward, lambda: penalty.consolidate([data()])):
        with pytest.raises(ValueError, match=r"'2\.weight'.*release"):
            use()
    penalty.release(["2.weight"])
    penalty.release(["2.bias"])
    assert value(penalty) > 0
    assert list(penalty.importance()) == ["0.weight", "0.bias"]
    penalty.consolidate([data(classes=2)])
    assert penalty.importance().keys() == dict(model.named_parameters()).keys()


@pytest.mark.parametrize("released", ["0.weight", "0.bias"])
def test_a_released_parameter_counts_as_not_having_moved(name, released):
    model = mlp()
    penalty = Penalty(model, ESTIMATORS[name], strength=1.0)
    consolidate(penalty, model, *data())
    anchor = model.get_parameter(released).detach().clone()
    shake(model).get_parameter(released).data.copy_(anchor)
    expected = value(penalty)
    model.get_parameter(released).data += 5
    penalty.release([released])
    assert value(penalty) == pytest.approx(expected)
    with pytest.raises(ValueError, match="no parameter 'head'"):
        penalty.release(["head"])


@pytest.fixture
def process_group(tmp_path):
    store = torch.distributed.FileStore(str(tmp_path / "store"), 1)
    torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.usefixtures("process_group")
@pytest.mark.parametrize(
    "wrap",
    [
        nn.DataParallel,
        nn.parallel.DistributedDataParallel,
        lambda model: torch.compile(model, backend="aot_eager"),
        lambda model: torch.compile(nn.parallel.DistributedDataParallel(model), backend="eager"),
    ],
)
def test_wrappers_change_neither_names_nor_values(name, wrap):
    model, batch = mlp(), data()
    plain, wrapped = (Penalty(m, ESTIMATORS[name], strength=1.0) for m in (model, wrap(model)))
    plain.consolidate([batch])
    wrapped.consolidate([batch])
    assert_same(wrapped.importance(), plain.importance())
    wrapped.load_state_dict(plain.state_dict())
    shake(model)
    assert value(wrapped) == pytest.approx(value(plain))


def test_a_compiled_part_and_a_compiled_step(name):
    model = mlp()
    penalty = moved_penalty(name, model)
    before = value(penalty)
    model[0] = torch.compile(model[0], backend="aot_eager")
    assert value(torch.compile(lambda: 2 * penalty(), backend="aot_eager")) == pytest.approx(
        2 * before
    )
    penalty.consolidate([data()])
    assert "general path" not in penalty.describe()


def test_a_deep_copy_holds_the_copied_model(name):
    model = mlp()
    penalty = moved_penalty(name, model)
    before = value(penalty)
    twin_model, twin = copy.deepcopy((model, penalty))
    assert value(twin) == before
    shake(twin_model)
    assert value(twin) != before == value(penalty)


@pytest.mark.parametrize("chosen", [False, True])
def test_removing_a_head_from_a_list_names_that_head(name, chosen):
    model = nn.ModuleList([nn.Linear(4, 3) for _ in range(3)]).double()
    parameters = list(dict(model.named_parameters())) if chosen else None
    penalty = Penalty(model, ESTIMATORS[name], strength=1.0, parameters=parameters)
    penalty.consolidate([data()[0]], forward=lambda m, x: (sum(head(x) for head in m), None))
    del model[0]
    with pytest.raises(ValueError, match=r"'0\.weight'.*removed"):
        penalty()
    penalty.release(["0.weight", "0.bias"])
    assert value(penalty) == 0
    penalty.consolidate([data()[0]], forward=lambda m, x: (m[0](x), None))
    assert sorted(penalty.importance()) == ["0.bias", "0.weight", "1.bias", "1.weight"]
