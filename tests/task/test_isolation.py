"""Consolidating changes nothing but the penalty, and a failure not even that."""

import copy
import gc
import io
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import CheckpointFunction
from torch.utils.data import DataLoader, TensorDataset

import limpet
from limpet import Penalty
from tests import reference
from tests.helpers import (
    ESTIMATORS,
    Net,
    assert_same,
    consolidate,
    data,
    gaussian_fisher,
    mlp,
    shake,
    times,
    trained_optimizer,
    value,
)

every_estimator = pytest.mark.parametrize("name", ESTIMATORS)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return x


def snapshot(model):
    return {
        "state": {name: tensor.tolist() for name, tensor in model.state_dict().items()},
        "grads": [None if p.grad is None else p.grad.tolist() for p in model.parameters()],
        "trainable": [p.requires_grad for p in model.parameters()],
        "modes": [module.training for module in model.modules()],
        "hooks": [len(m._forward_hooks) + len(m._forward_pre_hooks) for m in model.modules()],
        "random": torch.get_rng_state().tolist(),
        "torch": ("apply" in vars(CheckpointFunction), torch.is_grad_enabled()),
    }


def busy_model():
    model = nn.Sequential(*mlp(), nn.BatchNorm1d(3), nn.Dropout(), Counter()).double()
    model[1].eval()
    return model


@every_estimator
@pytest.mark.parametrize("calibrate", [False, True])
def test_everything_is_left_as_it_was(name, calibrate):
    model, (x, y) = busy_model(), data()
    optimizer = trained_optimizer(model, x, y)
    model[0].weight.grad = torch.ones_like(model[0].weight)
    model[2].bias.requires_grad_(False)
    names = [name for name, _ in model.named_parameters()]
    penalty = Penalty(model, ESTIMATORS[name], strength=1.0, calibrate=calibrate, parameters=names)
    before = snapshot(model)
    penalty.consolidate(DataLoader(TensorDataset(x, y), 4, shuffle=True), optimizer=optimizer)
    assert snapshot(model) == before


@every_estimator
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_works_without_grad_mode(name, mode):
    model, (x, y) = mlp(), data()
    optimizer = trained_optimizer(model, x, y)
    plain, penalty = (Penalty(model, ESTIMATORS[name], strength=1.0) for _ in range(2))
    plain.consolidate([(x, y)], optimizer=optimizer)
    with mode():
        penalty.consolidate([(x.clone(), y.clone())], optimizer=optimizer)
        assert value(penalty) == 0
    shake(model)
    penalty().backward()
    penalty.backward()
    assert value(penalty) == pytest.approx(value(plain))
    assert value(penalty) > 0


class Interrupted:
    def __iter__(self):
        yield data()
        raise KeyboardInterrupt


def with_nan():
    x, y = data()
    x[5, 1] = torch.nan
    return x, y


FAULTS = {
    "no data": (lambda: [], None, ValueError, "no data"),
    "empty batch": (lambda: [data(0)], None, ValueError, "no data"),
    "NaN": (
        lambda: [with_nan()] * 9 + [(torch.full((99, 4), torch.nan).double(), data(99)[1])],
        None,
        ValueError,
        "NaN",
    ),
    "label": (lambda: [(data()[0], torch.full((7,), 3))], None, ValueError, "out of range"),
    "cut off": (lambda: [data()], lambda m, b: (m(b[0]).detach(), b[1]), ValueError, "cut off"),
    "another model": (
        lambda: [data()],
        lambda m, b: (copy.deepcopy(m)(b[0]), b[1]),
        ValueError,
        "cut off",
    ),
    "interrupt": (Interrupted, None, KeyboardInterrupt, None),
}


@every_estimator
@pytest.mark.parametrize("fault", FAULTS)
def test_a_failure_changes_nothing(name, fault):
    make_loader, forward, error, cause = FAULTS[fault]
    model = busy_model()
    penalty = Penalty(model, ESTIMATORS[name], strength=1.0, decay=0.5)
    consolidate(penalty, model, *data())
    optimizer, loader = trained_optimizer(shake(model), *data()), make_loader()
    before = value(penalty), penalty.describe(), snapshot(model)
    with pytest.raises(error, match=cause):
        penalty.consolidate(loader, forward=forward, optimizer=optimizer)
    assert (value(penalty), penalty.describe(), snapshot(model)) == before


def test_weights_that_are_nan_are_no_anchor():
    model = mlp()
    model[0].bias.data[0] = torch.nan
    with pytest.raises(ValueError, match=r"'0\.bias' holds NaN"):
        Penalty(model, limpet.Identity(), strength=1.0).consolidate([])


def test_curvature_is_measured_in_evaluation_mode():
    model, (x, y) = busy_model(), data()
    assert_same(limpet.importance(model, [(x, y)]), reference.fisher(model, x, y))


@pytest.mark.parametrize("name", sorted(ESTIMATORS.keys() - {"eigenvector"}))
def test_batches_are_freed_as_they_are_used(name):
    """Without the garbage collector, so that a reference cycle would show."""
    model, alive, most = mlp(), weakref.WeakSet(), []
    optimizer = trained_optimizer(model, *data())

    def stream():
        for _ in range(12):
            x, y = data()
            alive.add(x.untyped_storage())
            most.append(len(alive))
            yield x, y

    gc.disable()
    try:
        limpet.importance(model, stream(), ESTIMATORS[name], optimizer=optimizer)
    finally:
        gc.enable()
    assert max(most) <= 3


@pytest.mark.parametrize("terminal", [True, False])
def test_progress_shows_on_a_terminal_only(terminal, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr("sys.stderr", stream)
    monkeypatch.setattr("limpet.task.finished._PROGRESS_DELAY", 0)
    limpet.importance(mlp(), [data()] * 2)
    assert "0/2" in stream.getvalue() if terminal else stream.getvalue() == ""


def test_an_adapter_that_eval_would_merge_is_measured_and_left_alone():
    class Merging(nn.Linear):
        def train(self, mode=True):
            self.merged = not mode
            return super().train(mode)

        def forward(self, x):
            return super().forward(x).detach() if self.merged else super().forward(x)

    model = Merging(1, 2, bias=False).train()
    nn.init.zeros_(model.weight)
    assert limpet.importance(model, [torch.ones(1, 1)])["weight"].tolist() == [[0.25], [0.25]]
    assert (model.training, model.merged) == (True, False)


def test_a_model_that_rewrites_its_weights_is_refused():
    model = mlp()
    model[1].register_forward_pre_hook(lambda *_: setattr(model[2].bias, "data", model[2].bias / 2))
    with pytest.raises(ValueError, match=r"rewrote its parameter '2\.bias'"):
        limpet.importance(model, [data()])


@pytest.mark.parametrize("name", sorted(ESTIMATORS))
def test_gradient_hooks_do_not_enter_the_curvature_and_stay(name):
    model, (x, y) = mlp(), data()
    options = {"optimizer": trained_optimizer(model, x, y)}
    expected = limpet.importance(model, [(x, y)], ESTIMATORS[name], **options)
    handles = [each.register_hook(torch.zeros_like) for each in model.parameters()]
    assert_same(limpet.importance(model, [(x, y)], ESTIMATORS[name], **options), expected)
    assert not torch.autograd.grad(model(x).sum(), model[0].weight)[0].any()
    handles[0].remove()
    assert torch.autograd.grad(model(x).sum(), model[0].weight)[0].any()


@pytest.mark.parametrize(
    "train",
    [
        lambda self, mode: nn.Module.train(self, mode),
        lambda self, loader=None, epochs=1: pytest.fail("the training loop was started"),
    ],
)
def test_a_model_may_have_a_train_of_its_own(train):
    model, (x, y) = type("Own", (nn.Linear,), {"train": train})(4, 3).double(), data()
    plain = nn.Linear(4, 3).double()
    plain.load_state_dict(model.state_dict())
    assert_same(limpet.importance(model, [x]), reference.fisher(plain, x, y))
    assert model.training


def test_a_partly_frozen_encoder_with_padding():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(2, 2, 2, batch_first=True), 2)
    encoder.layers[0].requires_grad_(False)
    model = Net(
        lambda m, x: m.head(m.encoder(x, src_key_padding_mask=(x == 0).all(-1))[:, 0]),
        encoder=encoder,
        head=nn.Linear(2, 1),
    )
    x = torch.tensor([[[1.0, 2.0], [2.0, 1.0]], [[1.0, 3.0], [0.0, 0.0]]])
    assert gaussian_fisher(model, [x], "head.bias") == pytest.approx(1)
    assert torch.backends.mha.get_fastpath_enabled()


def test_a_frozen_float8_parameter():
    model = Net(lambda m, x: m.w(x * m.gain.to(x.dtype)), w=times())
    model.gain = nn.Parameter(torch.tensor([2.0]).to(torch.float8_e4m3fn), requires_grad=False)
    assert gaussian_fisher(model, [torch.ones(2, 1)], "w.weight") == pytest.approx(4)


@pytest.mark.parametrize("name", ["exact", "batched", "kronecker", "eigenvector"])
def test_a_model_that_runs_only_under_its_own_autocast(name):
    """A bfloat16 layer and a float32 one, with `forward` wrapped as Accelerate wraps it."""
    plain, loader = mlp(dtype=torch.float32), [data(20, dtype=torch.float32)]
    model = copy.deepcopy(plain)
    model[0].bfloat16()
    forward = torch.autocast("cpu", torch.bfloat16)(model.forward)
    model.forward = lambda x: forward(x).float()
    seeded = {"generator": torch.Generator()}
    found = limpet.importance(model, loader, ESTIMATORS[name], **copy.deepcopy(seeded))
    assert_same(found, limpet.importance(plain, loader, ESTIMATORS[name], **seeded), 0.1)
