"""`merge` against closed forms and a dense solve that share no code with it."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.nn import functional as F

import limpet
from limpet import DiagonalFisher, KroneckerFisher
from limpet.integrations.peft import lora_adapters
from tests import reference
from tests.estimators.test_low_rank_fisher import cut
from tests.helpers import assert_same, data, mlp, shake
from tests.integrations.test_peft import language_model, plain_name, train_a_little


def consolidated(model, estimator, loader, options=None, **settings):
    penalty = limpet.Penalty(model, estimator, **{"strength": 1.0} | settings)
    penalty.consolidate(loader, **options or {})
    return penalty


def merged(base, penalties, **settings):
    limpet.merge(model := copy.deepcopy(base), penalties, **settings)
    return model


def matrix(layer):
    return torch.cat([layer.weight, layer.bias[:, None]], 1).detach()


@pytest.mark.parametrize("damping", [0.0, 0.3])
def test_diagonals_give_fisher_merging(damping):
    base, weights = mlp(), [1.0, 2.5, 0.2]
    experts, inputs = [shake(copy.deepcopy(base)) for _ in weights], [data()[0] for _ in weights]
    pairs = list(zip(experts, inputs, strict=True))
    penalties = [consolidated(e, DiagonalFisher(), [x], strength=float(x.norm())) for e, x in pairs]
    fishers = [reference.fisher(expert, x, None) for expert, x in pairs]
    expected = {}
    for name, start in base.state_dict().items():
        parts = [w * fisher[name] for w, fisher in zip(weights, fishers, strict=True)]
        pull = sum(part * e.state_dict()[name] for part, e in zip(parts, experts, strict=True))
        ridge = damping * sum(parts).mean()
        expected[name] = (pull + ridge * start) / (sum(parts) + ridge)
    assert_same(merged(base, penalties, weights=weights, damping=damping).state_dict(), expected)


def softmax_layer_curvature(layer, x, structure, shrink):
    """Over the rows of the weight and the bias side by side."""
    if structure == "diagonal":
        fisher = reference.fisher(layer, x, None)
        return torch.cat([fisher["weight"], fisher["bias"][:, None]], 1).flatten().diag()
    p, inputs = layer(x).detach().softmax(1), F.pad(x, (0, 1), value=1)
    g, a = p.mean(0).diag() - p.T @ p / len(x), inputs.T @ inputs / len(x)
    if structure == "low rank":
        g, a = cut(g, 2), cut(a, 2)
    if structure == "weight alone":
        a = F.pad(a[:-1, :-1], (0, 1, 0, 1))
    g = (1 - shrink) * g + shrink * g.trace() / len(g) * torch.eye(len(g)).double()
    return torch.kron(g, a.contiguous())


ESTIMATORS = {
    "diagonal": DiagonalFisher(),
    "dense": KroneckerFisher(),
    "weight alone": KroneckerFisher(),
    "low rank": KroneckerFisher(rank=2),
}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("settings", [{}, {"damping": 0.01, "shrink": 0.0}], ids=str)
@pytest.mark.parametrize(
    "structures",
    [
        ["dense"] * 3,
        ["low rank"] * 3,
        ["diagonal", "dense", "low rank"],
        ["weight alone", "weight alone", "low rank"],
    ],
    ids=", ".join,
)
def test_a_layer_equals_the_dense_solve(structures, settings, dtype, tmp_path):
    base, weights, files = nn.Linear(6, 5).double(), [1.0, 3.0, 0.5], []
    shrink, damping = settings.get("shrink", 0.75), settings.get("damping", 0.01)
    total, pull = 0, 0
    for number, (structure, weight) in enumerate(zip(structures, weights, strict=True)):
        expert, x = shake(copy.deepcopy(base)), torch.randn(12, 6).double() + number
        curvature = weight * softmax_layer_curvature(expert, x, structure, shrink)
        total, pull = (
            total + curvature,
            pull + curvature @ (matrix(expert) - matrix(base)).flatten(),
        )
        expert.bias.requires_grad_(structure != "weight alone")
        files.append(tmp_path / f"{number}.safetensors")
        consolidated(expert.to(dtype), ESTIMATORS[structure], [x.to(dtype)]).save(files[-1])
    system = total + damping * total.diagonal().mean() * torch.eye(35).double()
    expected = matrix(base) + torch.linalg.solve(system, pull).view(5, 7)
    actual = matrix(merged(base.to(dtype), files, weights=weights, **settings)).double()
    torch.testing.assert_close(actual, expected, rtol=0, atol=torch.finfo(dtype).eps ** 0.5)


@pytest.mark.parametrize("rank", [None, 8])
def test_linear_experts_give_joint_least_squares(rank):
    base, penalties, tasks = nn.Linear(4, 2).double(), [], []
    for number, examples in enumerate([3, 9, 20]):  # the first leaves its expert undetermined
        x, y = torch.randn(examples, 4).double() + number, torch.randn(examples, 2).double()
        tasks.append((F.pad(x, (0, 1), value=1), y))
        solution, expert = tasks[-1][0].pinverse() @ y, copy.deepcopy(base)
        expert.load_state_dict({"weight": solution[:4].T, "bias": solution[4]})
        options = {"likelihood": limpet.Gaussian()}
        penalties.append(consolidated(expert, KroneckerFisher(rank=rank), [x], options))
    x, y = map(torch.cat, zip(*tasks, strict=True))
    actual = merged(base, penalties, weights=[3, 9, 20], damping=0.0)
    torch.testing.assert_close(matrix(actual), (x.pinverse() @ y).T)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("rank", [None, 8])
def test_without_damping_what_no_expert_uses_stays_the_bases(rank, dtype):
    base = nn.Linear(6, 2, bias=False).to(dtype)
    expert, x = shake(copy.deepcopy(base)), torch.randn(3, 6).to(dtype)
    x[:, 0] = 0
    penalty = consolidated(
        expert, KroneckerFisher(rank=rank), [x], {"likelihood": limpet.Gaussian()}
    )
    model = merged(base, [penalty], damping=0.0)
    torch.testing.assert_close(model(x), expert(x), rtol=0, atol=1e-4)
    assert torch.equal(model.weight[:, 0], base.weight[:, 0])
    assert (model.weight - base.weight).norm() < 2 * (expert.weight - base.weight).norm()


@pytest.mark.parametrize("rank", [None, 2])
def test_a_grouped_convolution_merges_as_its_groups_do(rank):
    def halves(layer):
        parts = [nn.Conv1d(2, 3, 2).double() for _ in range(2)]
        for number, part in enumerate(parts):
            part.load_state_dict({n: v.chunk(2)[number] for n, v in layer.state_dict().items()})
        return parts

    def merge(base, pairs):
        fisher, options = KroneckerFisher(rank=rank), {"likelihood": limpet.Gaussian()}
        return merged(base, [consolidated(e, fisher, [x], options) for e, x in pairs], damping=0.0)

    base = nn.Conv1d(4, 6, 2, groups=2).double()
    pairs = [(shake(copy.deepcopy(base)), torch.randn(5, 4, 6).double()) for _ in range(2)]
    for number, half in enumerate(halves(merge(base, pairs))):
        own = [(halves(expert)[number], x.chunk(2, 1)[number]) for expert, x in pairs]
        assert_same(half.state_dict(), merge(halves(base)[number], own).state_dict())


def test_experts_that_each_trained_some_of_the_weights():
    base, penalties, expected = mlp(4, 5, 5, 3), [], {}
    for layer in ("0", "4"):
        expert = copy.deepcopy(base).requires_grad_(False)
        shake(expert.get_submodule(layer).requires_grad_())
        penalties.append(consolidated(expert, KroneckerFisher(), [data(30)]))
        expected |= {n: p.detach() for n, p in expert.named_parameters() if p.requires_grad}
    assert_same(merged(base, penalties, damping=0.0).state_dict(), base.state_dict() | expected)


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("structure", ["diagonal", "dense", "low rank"])
def test_lora_experts_merge_as_their_plain_twins_do(structure, tmp_path):
    base, _, batch = language_model()
    files, twins = [], []
    for rank, targets, whole in [(1, ["c_attn", "c_fc"], None), (3, ["c_fc", "c_proj"], ["ln_f"])]:
        config = LoraConfig(r=rank, lora_alpha=3, target_modules=targets, modules_to_save=whole)
        expert = get_peft_model(copy.deepcopy(base), config).double()
        train_a_little(expert)
        penalty = consolidated(expert, ESTIMATORS[structure], [batch], adapters=lora_adapters)
        files.append(tmp_path / str(rank))
        penalty.save(files[-1])
        names = [
            plain_name(n).replace(".modules_to_save.default", "") for n in penalty.importance()
        ]
        twin = expert.merge_and_unload()
        twins.append(consolidated(twin, ESTIMATORS[structure], [batch], parameters=names))
    actual = merged(base, files).state_dict()
    assert_same(actual, merged(base, twins).state_dict(), 1e-6)
    moved = {n.split(".")[-2] for n, v in base.state_dict().items() if not v.equal(actual[n])}
    assert moved == {"c_attn", "c_fc", "c_proj", "ln_f"}


def test_gradients_and_the_experts_stay_as_they_were():
    base = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Linear(5, 3)).bfloat16()
    expert = shake(copy.deepcopy(base).float())
    expert(x := torch.randn(9, 4))
    penalty = consolidated(expert, KroneckerFisher(), [x])
    before = penalty.state_dict()
    with torch.autocast("cpu"):
        model = merged(base, (each for each in [penalty]), damping=1e-6)
    assert all(p.grad is None and p.dtype == torch.bfloat16 for p in model.parameters())
    torch.testing.assert_close(model[1].weight, expert[1].weight.bfloat16())
    torch.testing.assert_close(model[1].running_var, expert[1].running_var.bfloat16())
    assert all(torch.equal(v, before[k]) for k, v in penalty.state_dict().items() if k != "limpet")
