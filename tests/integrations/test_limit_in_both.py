"""What a limit does alike under Transformers and Lightning, on a classifier."""

import copy

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from transformers import TrainerCallback

import limpet
from limpet import errors
from limpet.integrations.lightning import PenaltyCallback
from tests.integrations import two_tasks as two
from tests.integrations.by_hand import weights

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning", "ignore::FutureWarning")


class Transformers:
    """Four steps make an epoch, after which it saves. `steps` counts those that it took."""

    def __init__(self, folder, net, **ours):
        self.folder, self.steps = folder, 0
        if "keep" in ours:
            ours["keep"] = {name: self.kind(each) for name, each in ours["keep"].items()}
        counter = TrainerCallback()
        counter.on_optimizer_step = self.count
        self.ours = two.trainer(folder, net, ours=ours, callbacks=[counter])

    def count(self, *_, **__):
        self.steps += 1

    def kind(self, kind):
        if isinstance(kind, limpet.Keep):
            return limpet.Keep(self.kind(kind.examples), max_drift=kind.max_drift)
        return self.examples(kind)

    def examples(self, x):
        return two.rows(x)

    def consolidate(self, x):
        self.ours.consolidate(self.examples(x))

    def train(self, epochs, *, saves=False, resume=None):
        trainer = self.ours
        trainer.optimizer, trainer.args.max_steps = None, 4 * epochs
        trainer.args.save_strategy = "epoch" if saves else "no"
        trainer.train(resume and str(resume))

    def checkpoint(self, epoch):
        return self.folder / f"checkpoint-{4 * epoch}"

    def swap_state(self, epoch, other):
        file = self.checkpoint(epoch) / "limit.safetensors"
        file.unlink()
        if other:
            file.write_bytes((other.checkpoint(epoch) / file.name).read_bytes())


class Lightning(Transformers):
    def __init__(self, folder, net, **ours):
        self.folder, self.steps, self.module = folder, 0, two.Module(net)
        if "keep" in ours:
            ours["keep"] = {name: self.kind(each) for name, each in ours["keep"].items()}
        self.ours = PenaltyCallback(**ours) if ours else None
        self.trainer = two.lightning.Trainer(accelerator="cpu", logger=False)

    def examples(self, x):
        shuffled = {"shuffle": True, "generator": torch.Generator()}
        return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x), 16, **shuffled)

    def consolidate(self, x):
        self.ours.consolidate(self.trainer, self.examples(x))

    def train(self, epochs, *, saves=False, resume=None):
        callbacks = [LambdaCallback(on_train_batch_end=self.count), *filter(None, [self.ours])]
        callbacks += saves * [ModelCheckpoint(self.folder, "{epoch}", save_top_k=-1)]
        settings = {"max_epochs": epochs, "enable_checkpointing": saves, "resume": resume}
        self.trainer = two.fit(self.folder, *callbacks, module=self.module, **settings)

    def checkpoint(self, epoch):
        return self.folder / f"epoch={epoch - 1}.ckpt"

    def swap_state(self, epoch, other):
        checkpoint = torch.load(self.checkpoint(epoch), weights_only=True)
        del checkpoint["limpet_limit"]
        if other:
            checkpoint["limpet_limit"] = torch.load(other.checkpoint(epoch))["limpet_limit"]
        torch.save(checkpoint, self.checkpoint(epoch))


@pytest.fixture(params=[Transformers, Lightning])
def run(request):
    return request.param


@pytest.mark.parametrize("by_a_penalty", [False, True])
def test_it_learns_more_than_a_free_run_that_is_pulled_back(run, tmp_path, by_a_penalty):
    net, free = two.network(), two.network()
    penalty = limpet.Penalty(net, limpet.DiagonalFisher(), strength=1e9) if by_a_penalty else None
    limited = run(tmp_path, net, max_drift=two.LIMIT, penalty=penalty)
    if by_a_penalty and run is Transformers:  # whose batches are for the wrapper
        limited.ours.penalty = penalty = limpet.Penalty(
            limited.ours.model, penalty.estimator, strength=1e9
        )
    limited.consolidate(two.OLD)
    limited.train(15)
    run(tmp_path, free).train(15)
    assert two.drift(free) > 10 * two.LIMIT
    assert limited.ours.drift() <= two.LIMIT
    assert two.drift(net) < 1.25 * two.LIMIT
    # The feedback has done the work, and not the last pull-back.
    *_, before_the_end, _ = limited.ours.limit.budgets["old"].history
    assert before_the_end.drift < 4 * two.LIMIT
    rival = two.pulled_back(two.network(), free, lambda each: two.drift(each) <= two.LIMIT)
    assert two.gain(net) > 1.25 * two.gain(rival)
    assert limited.ours.penalty is penalty
    assert limited.ours.report().kinds["old"].multiplier > 0


def test_a_loose_limit_equals_plain_training(run, tmp_path):
    ours, plain = two.network(), two.network()
    run(tmp_path, ours, keep={"old": two.OLD}, max_drift=1000).train(1)
    run(tmp_path, plain).train(1)
    torch.testing.assert_close(weights(ours), weights(plain), rtol=0, atol=0)


def test_each_kind_keeps_its_own_limit_which_is_005_by_default(run, tmp_path):
    net, others = two.network(), two.inputs(4512, 5, old=False)
    limited = run(
        tmp_path, net, keep={"old": limpet.Keep(two.OLD, max_drift=0.004), "b": others[:512]}
    )
    limited.train(8)
    assert {k: v.limit for k, v in limited.ours.report().kinds.items()} == {"old": 0.004, "b": 0.05}
    assert two.drift(net) < 1.25 * 0.004
    assert 2 * 0.004 < two.drift(net, x=others[512:]) < 1.25 * 0.05


def test_it_says_which_kind_held_the_new_task_back(run, tmp_path, caplog):
    keep = {"apart": two.OLD, "alike": limpet.Keep(two.inputs(64, 5, old=False), max_drift=0.01)}
    run(tmp_path, None, keep=keep).train(3)
    assert "'alike' held the new task back" in caplog.text


def test_later_runs_hold_unfrozen_weights_and_keep_the_earlier_reference(run, tmp_path):
    net = two.network()
    net[0].requires_grad_(False)
    limited = run(tmp_path, net, max_drift=two.LIMIT)
    limited.consolidate(two.OLD)
    limited.train(1)
    after_the_first = copy.deepcopy(net)
    limited.consolidate(two.inputs(512, 5, old=False))
    net.requires_grad_(True)
    limited.train(4)
    assert list(limited.ours.report().kinds) == ["old", "old 2"]
    assert two.drift(net) < 1.25 * two.LIMIT
    later = two.drift(net, after_the_first, two.inputs(4000, 6, old=False))
    assert later < 1.25 * two.LIMIT
    assert not torch.equal(net[0].weight, after_the_first[0].weight)


def test_batch_norms_statistics_stand_still(run, tmp_path):
    net = two.network(batch_norm=True)
    limited = run(tmp_path, net, keep={"old": two.OLD})
    for _ in range(2):
        limited.train(1)
    assert net[1].training
    assert not net[1].running_mean.any()


def test_checkpoints_hold_no_example_and_resume_exactly_with_the_same_data(run, tmp_path):
    def started(folder, old=two.OLD, net=None):
        limited = run(tmp_path / folder, net := net or two.network(), max_drift=two.LIMIT)
        if old is not None:
            limited.consolidate(old)
        return limited, net

    (unbroken, expected), (foreign, _) = started("own"), started("foreign", net=two.network(1))
    unbroken.train(3, saves=True)
    foreign.train(2, saves=True)
    assert not two.holds_an_example(tmp_path, two.OLD)
    resumed, net = started("resumed")
    resumed.train(3, resume=unbroken.checkpoint(1))
    assert resumed.steps == 8
    torch.testing.assert_close(weights(net), weights(expected), rtol=0, atol=0)

    def assert_refused(words, old=two.OLD):
        refused, _ = started("refused", old)
        with pytest.raises(errors.MismatchError, match=words):
            refused.train(3, resume=unbroken.checkpoint(1))
        assert not refused.steps

    assert_refused("give the same ones again", old=None)
    assert_refused("not those of the checkpoint", old=two.OLD + 1)
    unbroken.swap_state(1, foreign)
    assert_refused("another run")
    unbroken.swap_state(1, None)
    assert_refused("holds no state of a limit")


def test_mistakes_are_refused_before_any_step(run, tmp_path):
    for limit in (0, -0.1, float("nan"), "0.05", True):
        with pytest.raises(errors.ArgumentError, match="max_drift"):
            run(tmp_path, None, max_drift=limit)
    with pytest.raises(errors.BadTypeError, match="max_drift"):
        run(tmp_path, None, penalty=None)
    limited = run(tmp_path, None, max_drift=two.LIMIT)
    with pytest.raises(errors.UnsupportedError, match="keep="):
        limited.train(1)
    with pytest.raises(errors.BadValueError, match="no drift yet"):
        limited.ours.drift()
    based = run(tmp_path, None, keep={"old": two.OLD}, reference="base")
    with pytest.raises(errors.BadValueError, match="this run has none"):
        based.train(1)
    assert limited.steps == based.steps == 0


def test_a_limit_refuses_to_go_on_with_another_model(run, tmp_path):
    limited = run(tmp_path, None, keep={"old": two.OLD})
    limited.train(1)
    if run is Lightning:
        limited.module = two.Module()
    else:
        limited.ours.model = two.Model(two.network())
    with pytest.raises(errors.BadValueError, match="another model"):
        limited.train(1)
