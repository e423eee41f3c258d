"""The real DeepSpeed, in two processes on a CPU."""

import os
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import limpet
from tests.helpers import batches, data
from tests.integrations import by_hand
from tests.integrations.test_transformers import Classifier, arguments
from tests.sharding import trainers
from tests.sharding.world import failure, finished, launch, selected

os.environ |= {"DS_ACCELERATOR": "cpu"}


def prepared(case, world):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would compile for minutes
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # it asks for fast kernels
    deepspeed.init_distributed("gloo")
    return case(world)


def engine_for(model, stage, accumulation=1, **more):
    import deepspeed

    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": accumulation,
        "gradient_clipping": by_hand.CLIP,
        "zero_optimization": {"stage": stage},
        "zero_allow_untested_optimizer": True,
    }
    optimizer = by_hand.optimizer_of(model)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config | more)[0]


def in_a_loop(world, stage, in_the_loss=False, **more):
    model, penalty, x, y = by_hand.new_task()
    engine = engine_for(model, stage, accumulation=2, **more)
    x = x.to(model[0].weight.dtype)
    for example in [*range(world.rank, 8, 2)] * 2:
        loss = F.cross_entropy(engine(x[example, None]).float(), y[example, None])
        engine.backward(loss + penalty() if in_the_loss else loss)
        if engine.is_gradient_accumulation_boundary() and not in_the_loss:
            penalty.backward()
        engine.step()
    return {"weights": [weight.float() for weight in by_hand.weights(model)]}


def consolidated_and_pulled_back(world):
    """On the engine itself. The next step must start from the weights that were pulled back."""
    model, _, x, y = by_hand.new_task()
    expected = limpet.importance(model, [x[:7]])
    engine = engine_for(model, 2)
    penalty = limpet.Penalty(engine, limpet.DiagonalFisher(), strength=1.0)
    penalty.consolidate([x[world.rank : 7 : 2]], group=torch.distributed.group.WORLD)
    torch.testing.assert_close(penalty.importance(), expected)
    budget = limpet.Budget(penalty, limpet.Drift(engine, [x]), limit=1e-5)

    def step():
        engine.backward(F.cross_entropy(engine(x), y))
        engine.step()

    step()
    with pytest.warns(limpet.errors.PulledBackWarning):
        budget.finish()
    engine.optimizer.param_groups[0]["lr"] = 0.0
    step()
    return {"drift": budget.drift()}


def refusals(world):
    from limpet.integrations.transformers import PenaltyTrainer

    model, penalty, *_ = by_hand.new_task()
    x, y = data(dtype=torch.float32)
    engine = engine_for(model, 2)
    messages = {"early": failure(penalty.backward)}
    engine.backward(F.cross_entropy(engine(x), y))
    messages["precondition"] = failure(penalty.precondition, 1.0)
    engine.step()
    messages["late"] = failure(penalty.backward)
    model, penalty, *_ = by_hand.new_task()
    engine_for(model, 3)
    messages |= {"step": failure(penalty.backward), "measure": failure(penalty.consolidate, [x])}
    with trainers.engine("zero3") as options:
        args = arguments("refused", **options)
        messages["trainer"] = failure(PenaltyTrainer, Classifier(), args, max_drift=0.1)
    return messages


def beside_ddp(case, name, world):
    return {"ddp": case(world, "ddp"), "zero": case(world, name)}


SCALED = {"fp16": {"enabled": True, "loss_scale": 128}}
LOOPS = {
    **{f"stage {stage}": (partial(in_a_loop, stage=stage), 1e-5) for stage in (0, 1, 2)},
    "stage 2, in the loss": (partial(in_a_loop, stage=2, in_the_loss=True), 1e-5),
    "stage 2, loss scaling": (partial(in_a_loop, stage=2, **SCALED), 3e-3),
}
TRAINERS = {
    "trainer, stage 1": partial(beside_ddp, trainers.with_a_penalty, "zero1"),
    "trainer, stage 2": partial(beside_ddp, trainers.with_a_penalty, "zero2"),
    "trainer, max_drift": partial(beside_ddp, partial(trainers.under_a_limit, lora=True), "zero2"),
}


@pytest.fixture(scope="module")
def results(request, tmp_path_factory):
    cases = {name: case for name, (case, _) in LOOPS.items()} | TRAINERS
    cases |= {"budget": consolidated_and_pulled_back, "refusals": refusals}
    cases = {name: partial(prepared, case) for name, case in selected(request, cases).items()}
    folder = tmp_path_factory.mktemp("deepspeed")
    return launch(2, cases, folder, imports=(*trainers.IMPORTS, "deepspeed"))


@pytest.mark.parametrize("name", LOOPS)
def test_it_gives_the_weights_of_one_process(results, name):
    model, penalty, x, y = by_hand.new_task()
    by_hand.train(model, penalty, [(*batch, 1) for batch in batches(4, x, y)[:2]] * 2)
    for result in finished(results[name]):
        torch.testing.assert_close(
            result["weights"], by_hand.weights(model), rtol=0, atol=LOOPS[name][1]
        )


@pytest.mark.parametrize("name", TRAINERS)
def test_the_trainer_trains_and_resumes_as_under_ddp(results, name):
    both = finished(results[name])
    trainers.assert_alike(*([each[engine] for each in both] for engine in ("zero", "ddp")))


@pytest.mark.parametrize("name", ["budget"])
def test_a_pull_back_reaches_the_optimizers_own_weights(results, name):
    for result in finished(results[name]):
        assert 0 < result["drift"] <= 1e-5


@pytest.mark.parametrize("name", ["refusals"])
def test_what_would_do_nothing_is_refused_by_name(results, name):
    words = dict.fromkeys(["early", "late"], "DeepSpeed holds no gradients now")
    words |= dict.fromkeys(["step", "measure", "trainer"], "DeepSpeed ZeRO-3")
    words["precondition"] = "DeepSpeed keeps a slice"
    for result in finished(results[name]):
        for case, expected in words.items():
            assert result[case].startswith("UnsupportedError"), case
            assert expected in result[case]
