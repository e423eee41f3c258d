"""`DriftLimit` in a hand-written loop, judged by brute force on inputs that it never saw."""

import copy
import itertools
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import limpet
from limpet import Keep, errors
from limpet.limit.controller import Controller
from limpet.weights.digest import model_digest
from tests.drift.test_drift import divergences, through_a_file
from tests.helpers import mlp, shake

LIMIT = 0.05


def points(count, centre, seed):
    return torch.randn(count, 6, generator=torch.Generator().manual_seed(seed)) + centre


def network():
    torch.manual_seed(0)
    return shake(mlp(6, 32, 3, dtype=torch.float32))


def task(centre=2.0, column=0):
    inputs = points(256, centre, 7)
    return inputs, inputs[:, column : column + 3].argmax(1)


def train(model, limit, steps, new=None, optimizer=None):
    inputs, labels = new or task()
    optimizer = optimizer or torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), labels).backward()
        if limit is not None:
            limit.backward()
        optimizer.step()
        if limit is not None:
            limit.step()
    return F.cross_entropy(model(inputs), labels).item()


def true_drift(reference, model, centre):
    fresh = points(4000, centre, 99)
    return divergences(reference.eval()(fresh), model.eval()(fresh)).mean().item()


def kept(centre=0.0, count=2048):
    return list(points(count, centre, 1).split(64))


def two_kinds():
    return {"loose": kept(), "tight": Keep(kept(-1.0), max_drift=0.005)}


def test_each_kind_ends_near_its_own_limit_without_a_warning():
    model = network()
    limit = limpet.DriftLimit(model, two_kinds(), LIMIT)
    train(model, limit, 150)
    with warnings.catch_warnings(action="error"):
        report = limit.finish()
    assert report.within_limit
    assert [kind.limit for kind in report.kinds.values()] == [LIMIT, 0.005]
    assert 0.4 * LIMIT < true_drift(network(), model, 0.0) < 1.15 * LIMIT
    assert 0.4 * 0.005 < true_drift(network(), model, -1.0) < 1.15 * 0.005


def test_feedback_learns_more_than_pulling_a_free_run_back(monkeypatch):
    def final_loss():
        limit = limpet.DriftLimit(model := network(), {"old": kept()}, LIMIT)
        train(model, limit, 100)
        limit.finish()
        assert true_drift(network(), model, 0.0) < 1.15 * LIMIT
        return train(model, None, 0)

    steered = final_loss()
    monkeypatch.setattr(Controller, "multiplier", lambda *_: 0.0)
    with pytest.warns(errors.PulledBackWarning):
        assert steered < final_loss() - 0.1


def test_a_long_pull_back_spares_the_new_task_if_it_was_shown_some():
    # The new task uses an input that is nearly zero on the old data.
    scales = torch.tensor([1, 1, 1, 0.05, 0.05, 0.05])
    inputs = points(256, 0.0, 7) * scales.flip(0)
    new, fresh = (inputs, inputs[:, 3:].argmax(1)), points(4000, 0.0, 99) * scales

    def final_loss(**options):
        limit = limpet.DriftLimit(model := network(), [b * scales for b in kept()], **options)
        train(model, None, 60, new)
        with pytest.warns(errors.PulledBackWarning):
            limit.finish()
        assert divergences(network()(fresh), model(fresh)).mean() < 1.15 * LIMIT
        return train(model, None, 0, new)

    assert final_loss(new=[new]) < final_loss() - 0.05


def test_a_new_class_that_took_over_is_pulled_back_by_its_bias():
    model = nn.Sequential(*network())
    limit = limpet.DriftLimit(model, {"old": kept()}, LIMIT)
    old, model[-1] = model[-1], nn.Linear(32, 4)
    model[-1].weight.data[:3], model[-1].bias.data[:3] = old.weight.data, old.bias.data
    new = points(256, 3.0, 7), torch.full((256,), 3)
    train(model, None, 30, new, torch.optim.Adam(model[-1].parameters(), 0.03))
    with pytest.warns(errors.PulledBackWarning, match="back to where they began"):
        limit.finish()
    fresh = points(4000, 0.0, 99)
    then, now = network()(fresh).log_softmax(1), model(fresh).log_softmax(1)[:, :3]
    assert LIMIT / 2 < (then.exp() * (then - now)).sum(1).mean() < 1.3 * LIMIT


def test_a_loose_limit_equals_plain_training_and_is_seldom_measured():
    limit = limpet.DriftLimit(model := network(), {"old": kept()}, 100.0)
    train(model, limit, 100)
    train(plain := network(), None, 100)
    assert not limit.finish().notes
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), rtol=0, atol=0)
    assert len(limit.budgets["old"].history) < 16


def test_the_kind_that_conflicts_with_the_task_is_named():
    keep = {"far": kept(-6.0), "same": kept(2.0)}
    limit = limpet.DriftLimit(model := network(), keep, LIMIT)
    train(model, limit, 80)
    assert 'keep={"same": limpet.Keep(examples, max_drift=0.2)}' in limit.finish().notes[-1]


def test_a_later_kind_is_compared_with_later_weights_and_the_first_stays_put():
    limit = limpet.DriftLimit(model := network(), {"old": kept()}, LIMIT)
    train(model, limit, 60)
    limit.finish()
    middle = copy.deepcopy(model)
    limit.add("first task", kept(2.0))
    train(model, limit, 60, task(-2.0, 3))
    limit.finish()
    assert true_drift(network(), model, 0.0) < 1.15 * LIMIT
    assert true_drift(middle, model, 2.0) < 1.15 * LIMIT < true_drift(network(), model, 2.0)


def test_a_second_run_stays_near_the_base_and_keeps_the_first_ones_skill():
    model = with_lora(network())
    first = limpet.DriftLimit(model, {"old": kept()}, LIMIT)
    train(model, first, 100)
    first.finish()
    tuned = copy.deepcopy(model)
    keep = {"old": Keep(kept(), reference="base"), "skill": kept(2.0)}
    second = limpet.DriftLimit(model, keep, LIMIT)
    assert second.report().kinds["old"].drift > 0.4 * LIMIT
    before = train(model, None, 0, task(-3.0, 3))
    train(model, second, 100, task(-3.0, 3))
    second.finish()
    assert train(model, None, 0, task(-3.0, 3)) < before - 0.1
    assert true_drift(network(), model, 0.0) < 1.15 * LIMIT
    assert true_drift(tuned, model, 2.0) < 1.15 * LIMIT


def test_the_callers_penalty_keeps_the_limit_without_oscillating():
    # In one layer, since a deeper network finds changes that curvature by layer does not see.
    start = copy.deepcopy(model := nn.Linear(6, 3))
    penalty = limpet.Penalty(model, limpet.KroneckerFisher(), strength=1e9)
    limit = limpet.DriftLimit(model, {"old": kept()}, LIMIT, penalty=penalty)
    optimizer, late = torch.optim.Adam(model.parameters(), 0.01), []
    train(model, limit, 150, optimizer=optimizer)
    for _ in range(6):
        train(model, limit, 10, optimizer=optimizer)
        late.append(true_drift(start, model, 0.0))
    assert limit.budgets["old"].teacher is None
    assert 0 < penalty.strength < 1e6
    assert 0.6 * LIMIT < min(late) < max(late) < 1.15 * LIMIT


def test_weights_that_are_unfrozen_later_and_running_statistics_are_held():
    def made():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(6, 12), nn.BatchNorm1d(12), nn.Linear(12, 3))

    (model := made())[0].requires_grad_(False)
    limit = limpet.DriftLimit(model, {"old": kept()}, 1e-3)
    model.requires_grad_(True)
    train(model, limit, 2, optimizer=torch.optim.Adam(model.parameters(), 0.5))
    with pytest.warns(errors.PulledBackWarning, match="back to where they began"):
        limit.finish()
    assert model[1].training
    assert not model[1].running_mean.any()
    assert true_drift(made(), model, 0.0) < 1.15e-3


def test_distillation_finds_the_limit_where_the_first_weights_are_over_it():
    model = network()
    list(model.parameters())[-1].requires_grad_(False)
    limit = limpet.DriftLimit(model, {"old": kept()}, LIMIT)
    list(model.parameters())[-1].data[0] += 1.5
    assert true_drift(network(), model, 0.0) > 2 * LIMIT
    with pytest.warns(errors.PulledBackWarning, match="distillation found"):
        limit.finish()
    assert 0.5 * LIMIT < true_drift(network(), model, 0.0) < 1.15 * LIMIT


@pytest.mark.filterwarnings("ignore::limpet.errors.PulledBackWarning")
@pytest.mark.parametrize("distils", [True, False])
def test_a_second_run_that_began_near_the_limit_keeps_what_it_learned(distils):
    torch.manual_seed(0)
    model, used = nn.Linear(6, 3), torch.arange(6) < 5
    first, old = copy.deepcopy(model), [batch * used for batch in kept(count=512)]
    penalty = None if distils else limpet.Penalty(model, limpet.DiagonalFisher(), strength=1.0)
    limit = limpet.DriftLimit(model, {"old": old}, LIMIT, penalty=penalty)
    model.bias.data[0] += 2
    limit.finish()
    limit.add("later", Keep(old, max_drift=1.0))
    model.bias.data[0] += 0.2
    model.weight.data[:, 5] += 1  # which no old input uses
    limit.finish()
    fresh = points(4000, 0.0, 99) * used
    assert 0.5 * LIMIT < divergences(first(fresh), model(fresh)).mean() < 1.15 * LIMIT
    learned = (model.weight - first.weight)[:, 5].mean().item()
    assert learned == pytest.approx(1) if distils else learned < 0.5


def test_a_kind_added_after_resuming_a_lone_budget_keeps_its_own_reference():
    model, old, later = network(), kept(count=256), kept(2.0, 256)
    drifts = {"drift": limpet.Drift(model, old[:1]), "teacher": limpet.Drift(model, old[1:])}
    limit = limpet.DriftLimit(model, {})
    limit.load_state_dict(limpet.Budget(None, **drifts, limit=LIMIT).state_dict())
    shake(model, 0.05)
    limit.add("later", later)
    resumed = limpet.DriftLimit(model, {"old": old, "later": later})
    resumed.load_state_dict(limit.state_dict())
    kinds = resumed.report().kinds
    assert kinds["later"].drift < 1e-6 < 1e-3 < kinds["old"].drift
    with pytest.raises(errors.MismatchError, match="own_text"):
        limpet.DriftLimit(model, {"later": later}).load_state_dict(limit.state_dict())


def test_a_limit_out_of_reach_leaves_the_trained_weights():
    model = network().requires_grad_(False)
    list(model.parameters())[-1].requires_grad_(True)
    limit = limpet.DriftLimit(model, {"old": kept()}, 1e-3)
    next(model.parameters()).mul_(-1)
    train(model, limit, 3)
    trained = copy.deepcopy(model.state_dict())
    with pytest.raises(errors.OverLimitError, match="'old'"):
        limit.finish()
    torch.testing.assert_close(model.state_dict(), trained, rtol=0, atol=0)


def test_a_limit_below_the_rounding_noise_names_the_precision():
    old = [batch.bfloat16() for batch in kept()]
    with pytest.raises(errors.BadValueError, match=r"precision of torch\.bfloat16"):
        limpet.DriftLimit(network().bfloat16(), {"old": old}, 1e-7)
    assert limpet.DriftLimit(network().bfloat16(), {"old": old}, 1e-2).report().drift < 1e-4


def test_a_model_that_runs_only_under_autocast_is_measured_so():
    model = nn.Sequential(network().bfloat16(), nn.Linear(3, 3))
    limit = limpet.DriftLimit(model, {"old": kept()}, LIMIT, autocast=torch.bfloat16)
    shake(model)
    assert limit.report().drift > 0


def with_lora(model):
    names = [name for name, layer in model.named_modules() if isinstance(layer, nn.Linear)]
    return get_peft_model(model, LoraConfig(r=3, target_modules=names))


@pytest.mark.filterwarnings("ignore::limpet.errors.PulledBackWarning")
def test_a_change_that_moves_no_weight_is_measured_after_finish():
    limit = limpet.DriftLimit(model := with_lora(network()), {"old": kept(count=512)}, LIMIT)
    train(model, limit, 20)
    assert limit.finish() is limit.finish() is limit.report()
    for layer in model.modules():
        if hasattr(layer, "scale_layer"):
            layer.scale_layer(3)
    assert limit.report().drift > 2 * LIMIT
    limit.finish()
    assert true_drift(network(), model, 0.0) < 1.3 * LIMIT


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_finish_works_in_the_callers_mode(mode):
    model = network()
    list(model.parameters())[-1].requires_grad_(False)
    limit = limpet.DriftLimit(model, {"old": kept(count=512)}, LIMIT, autocast=torch.bfloat16)
    list(model.parameters())[-1].data[0] += 1.5
    with mode(), pytest.warns(errors.PulledBackWarning, match="distillation found"):
        limit.finish()
    assert true_drift(network(), model, 0.0) < 1.3 * LIMIT


class Tokens(nn.Embedding):
    def forward(self, input_ids):
        return super().forward(input_ids).mean(1)


def token_batches(seed=0):
    rows = torch.randint(9, (64, 5), generator=torch.Generator().manual_seed(seed))
    return [{"input_ids": each} for each in rows.split(8)]


def test_reports_quote_examples_through_decode():
    keep = Keep(token_batches(), decode=lambda ids: ["abcdefghi"[each] for each in ids])
    limit = limpet.DriftLimit(Tokens(9, 3), {"old": keep})
    for report in (limit.report(), limit.finish()):
        assert report.kinds["old"].worst[0].tokens[0].text in set("abcdefghi")


class TestResuming:
    @pytest.fixture(scope="class")
    @staticmethod
    def saved():
        limit = limpet.DriftLimit(model := network(), two_kinds(), LIMIT)
        train(model, limit, 15, optimizer=(optimizer := torch.optim.Adam(model.parameters(), 0.01)))
        states = [through_a_file(each.state_dict()) for each in (model, optimizer, limit)]
        train(model, limit, 10, optimizer=optimizer)
        return *states, model

    @pytest.mark.parametrize("from_the_checkpoint", [False, True])
    def test_a_resumed_run_equals_an_unbroken_one(self, saved, from_the_checkpoint):
        weights, moments, state, unbroken = saved
        model = network()
        if from_the_checkpoint:
            model.load_state_dict(weights)
        limit = limpet.DriftLimit(model, two_kinds(), LIMIT)
        limit.load_state_dict(state)
        model.load_state_dict(weights)
        (optimizer := torch.optim.Adam(model.parameters())).load_state_dict(copy.deepcopy(moments))
        train(model, limit, 10, optimizer=optimizer)
        torch.testing.assert_close(model.state_dict(), unbroken.state_dict(), rtol=0, atol=0)

    def test_the_state_holds_only_the_reference_weights(self, saved):
        stored = [value for value in saved[2].values() if isinstance(value, torch.Tensor)]
        torch.testing.assert_close(stored, list(network().parameters()), rtol=0, atol=0)

    @pytest.mark.parametrize(
        ("keep", "cause"),
        [
            ({"loose": kept()}, "kept the kind 'tight'"),
            ({"loose": kept(), "tight": kept(-1.0, 2047)}, "are not those"),
            (two_kinds() | {"more": kept()}, "did not keep the kind 'more'"),
        ],
    )
    def test_other_examples_are_refused(self, saved, keep, cause):
        with pytest.raises(errors.MismatchError, match=cause):
            limpet.DriftLimit(network(), keep, LIMIT).load_state_dict(saved[2])

    @pytest.mark.parametrize("private", [False, True])
    @pytest.mark.parametrize(("first", "then"), [("start", "base"), ("base", "start")])
    def test_another_reference_is_refused(self, private, first, then):
        model = with_lora(network())
        limit, resumed = (
            limpet.DriftLimit(model, Keep(kept(count=128), reference=each, private=private))
            for each in (first, then)
        )
        with pytest.raises(errors.MismatchError, match=f'`reference="{first}"`'):
            resumed.load_state_dict(limit.state_dict())

    def test_other_weights_are_refused_before_a_step(self, saved):
        limit = limpet.DriftLimit(network(), two_kinds(), LIMIT)
        limit.load_state_dict(saved[2])
        with pytest.raises(errors.MismatchError, match="beside other weights"):
            limit.backward()

    def test_a_class_that_was_added_is_no_part_of_the_reference(self):
        def grown(model):
            head, old = nn.Linear(32, 4), model[-1]
            head.weight.data[:3], head.bias.data[:3] = old.weight.data, old.bias.data
            model[-1] = head
            return model

        limit = limpet.DriftLimit(model := network(), {"old": kept(count=512)})
        train(grown(model), limit, 3)
        resumed = limpet.DriftLimit(twin := copy.deepcopy(model), {"old": kept(count=512)})
        resumed.load_state_dict(limit.state_dict())
        assert resumed.report().drift == pytest.approx(limit.report().drift)
        torch.testing.assert_close(twin.state_dict(), model.state_dict(), rtol=0, atol=0)

    def test_an_adapter_may_come_after_the_limit(self):
        def started():
            limit = limpet.DriftLimit(model := network(), {"old": kept(count=512)})
            return with_lora(model), limit

        (model, limit), (twin, resumed) = started(), started()
        train(model, limit, 3)
        twin.load_state_dict(model.state_dict())
        resumed.load_state_dict(limit.state_dict())
        assert resumed.report().drift == pytest.approx(limit.report().drift)

    def test_own_kinds_take_changes_and_never_stand_in_for_the_callers(self):
        own = {name: Keep(token_batches(), private=False, max_drift=0.3) for name in "abc"}
        state = limpet.DriftLimit(model := Tokens(9, 3), own).state_dict()
        resumed = limpet.DriftLimit(model, {})
        resumed.load_state_dict(state, changes={"a": Keep(max_drift=0.01), "b": None})
        assert {name: b.limit for name, b in resumed.budgets.items()} == {"a": 0.01, "c": 0.3}
        with pytest.raises(errors.MismatchError, match="did not keep the kind 'd'"):
            resumed.load_state_dict(state, changes={"d": Keep(max_drift=0.01)})
        with pytest.raises(errors.MismatchError, match="are not those"):
            limpet.DriftLimit(model, {"a": token_batches(1)}).load_state_dict(state)

    def test_public_examples_that_a_file_cannot_hold_are_given_again(self):
        keep = {"old": Keep(kept(count=128), private=False)}
        state = through_a_file(limpet.DriftLimit(network(), keep).state_dict())
        limpet.DriftLimit(network(), keep).load_state_dict(state)
        with pytest.raises(errors.MismatchError, match="give the same ones again"):
            limpet.DriftLimit(network(), {}).load_state_dict(state)


class TestSampling:
    def rows(self, examples):
        budget = limpet.DriftLimit(network(), {"old": examples}).budgets["old"]
        first = (lambda batch: batch) if isinstance(examples, list) else (lambda batch: batch[0])
        return [
            [float(row[0]) for batch in drift.batches for row in first(batch)]
            for drift in (budget.drift, budget.teacher)
        ]

    @pytest.mark.parametrize("size", [4, 160])
    def test_duplicates_go_before_any_are_set_aside(self, size):
        held_out, train = self.rows(list(points(16, 0, 1).repeat(10, 1).split(size)))
        assert len(held_out + train) == len({*held_out, *train}) == 16
        assert held_out

    def test_a_shuffled_loader_gives_the_same_split_from_all_of_its_data(self):
        inputs = torch.arange(20_000.0)[:, None].expand(-1, 6)
        loader = DataLoader(TensorDataset(inputs), 100, shuffle=True)
        held_out, train = self.rows(loader)
        assert [held_out, train] == self.rows(loader)
        assert len(held_out + train) <= 4096
        assert min(held_out) < 1000 < 19_000 < max(held_out)

    def test_a_loaders_own_generator_is_neither_drawn_from_nor_depended_on(self):
        rows, draws = TensorDataset(points(5000, 0, 1)), torch.Generator()
        sampler = torch.utils.data.RandomSampler(rows, generator=draws)
        loader = DataLoader(rows, batch_sampler=torch.utils.data.BatchSampler(sampler, 500, False))
        first, state = self.rows(loader), draws.manual_seed(5).get_state()
        assert self.rows(loader) == first
        limpet.DriftLimit(network(), {}, new=DataLoader(rows, 8, shuffle=True, generator=draws))
        assert draws.get_state().equal(state)

    def test_an_endless_sampler_is_read_in_part(self):
        places = (i % 64 if i < 10**6 else 1 / 0 for i in itertools.count())
        loader = DataLoader(TensorDataset(points(64, 0, 1)), 1024, sampler=places)
        assert sum(map(len, self.rows(loader))) == 64

    def test_arrays_tell_batches_apart(self):
        def forward(model, batch):
            return model(torch.from_numpy(batch[0])), batch[1]

        batches = [
            (np.array(x.tolist(), "float32"), torch.zeros(8).long()) for x in kept()[0].split(8)
        ]
        budget = limpet.DriftLimit(network(), Keep(batches * 2, forward=forward)).budgets["kept"]
        assert budget.drift.examples + budget.teacher.examples == 64

    def test_numpy_is_not_needed(self, monkeypatch):
        monkeypatch.setattr(torch.Tensor, "numpy", None)
        assert all(self.rows(kept(count=16)))
        assert model_digest(network()) == model_digest(network()) != model_digest(shake(network()))

    def test_a_gpus_generator_is_neither_drawn_from_nor_depended_on(self, monkeypatch):
        monkeypatch.setattr(torch.cuda, "default_generators", (draws := torch.Generator(),))

        class Augmented(IterableDataset):
            def __iter__(self):
                return ((torch.randn(8, 6, generator=draws),) for _ in range(4))

        first, state = self.rows(Augmented()), draws.manual_seed(5).get_state()
        assert self.rows(Augmented()) == first
        assert draws.get_state().equal(state)

    def test_a_penalty_measures_a_bounded_number_of_tokens(self):
        texts = [{"input_ids": ids} for ids in torch.randint(9, (12, 4, 4096))]
        penalty = limpet.Penalty(model := Tokens(9, 3), limpet.DiagonalFisher("sample"), strength=1)
        with mock.patch.object(penalty, "consolidate", wraps=penalty.consolidate) as consolidate:
            limpet.DriftLimit(model, {"long": texts}, penalty=penalty)
        assert sum(batch["input_ids"].numel() for batch in consolidate.call_args.args[0]) == 2**16

    def test_an_endless_stream_is_read_in_part(self):
        class Endless(IterableDataset):
            def __iter__(self):
                while True:
                    yield (torch.randn(256, 6),)

        assert sum(map(len, self.rows(Endless()))) == 4096


def test_mistakes_are_refused():
    for keep, error, cause in [
        ({"old": ["some", "strings"]}, errors.BadTypeError, "own_kinds"),
        ({"old": Keep(max_drift=0.1)}, errors.BadTypeError, "needs batches"),
        ({"old": [torch.ones(9, 6)]}, errors.BadValueError, "two different examples"),
        ({"old": Keep(kept(), reference="base")}, errors.BadValueError, "no PEFT adapter"),
        ({1: kept()}, errors.BadTypeError, "names"),
    ]:
        with pytest.raises(error, match=cause):
            limpet.DriftLimit(network(), keep)
    with pytest.raises(errors.BadValueError, match="no kind"):
        limpet.DriftLimit(network(), {}).backward()
