"""Under FSDP2, each trainer does what it does under DDP, which other tests hold to a plain loop."""

from functools import partial

import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import ModelParallelStrategy

import limpet
from limpet.integrations.lightning import PenaltyCallback
from tests.helpers import data
from tests.integrations import by_hand
from tests.integrations.test_lightning import Module, loader, trainer_with
from tests.sharding.trainers import IMPORTS, assert_alike, under_a_limit, with_a_penalty
from tests.sharding.world import finished, launch, selected, whole


class Sharding(Module):
    def forward(self, x):
        return self.net(x)

    def configure_model(self):
        from torch.distributed.fsdp import fully_shard

        if self.device_mesh is not None:
            for unit in (self.net[0], self.net):
                fully_shard(unit, mesh=self.device_mesh["data_parallel"])


def in_lightning(world, name, limited):
    """The limited run saves one file, and the other a distributed checkpoint."""
    folder, results = f"lightning-{name}-{limited}", {}
    for resume in (None, f"{folder}/0.ckpt"):
        net, penalty, x, y = by_hand.new_task()
        if resume:
            penalty = limpet.Penalty(net, penalty.estimator, strength=penalty.strength)
        callback = PenaltyCallback(max_drift=0.002) if limited else PenaltyCallback(penalty)
        saving = ModelCheckpoint(folder, "{epoch}", save_top_k=-1, auto_insert_metric_name=False)
        strategy = ModelParallelStrategy(2, 1, save_distributed_checkpoint=not limited)
        trainer = trainer_with(
            callback,
            *([] if resume else [saving]),
            devices=2,
            strategy=strategy if name == "fsdp" else name,
            enable_checkpointing=not resume,
            use_distributed_sampler=False,
        )
        if limited:
            callback.consolidate(trainer, loader(*data(16, dtype=torch.float32)))
        own = slice(world.rank, 8, 2)
        trainer.fit(Sharding(net), loader(x[own], y[own]), ckpt_path=resume)
        result = {"weights": whole(dict(net.state_dict()))}
        assert all(hasattr(p, "to_local") == (name == "fsdp") for p in net.parameters())
        if limited:
            result["drift"] = callback.drift()
            assert 0 < result["drift"] <= 0.002
        else:
            result["penalty"] = penalty()
            callback.consolidate(trainer, loader(x[world.rank : 7 : 2], y[world.rank : 7 : 2]))
        results["resumed" if resume else "straight"] = result
    return results if limited else results | {"importance": penalty.importance()}


def beside_ddp(case, world, **fsdp):
    return {"ddp": case(world, "ddp"), "fsdp": case(world, "fsdp", **fsdp)}


CASES = {
    "trainer": partial(beside_ddp, with_a_penalty, state_dict_type="SHARDED_STATE_DICT"),
    "trainer, max_drift": partial(
        beside_ddp, partial(under_a_limit, lora=False), activation_checkpointing=True
    ),
    "trainer, max_drift, lora": partial(beside_ddp, partial(under_a_limit, lora=True)),
    "lightning": partial(beside_ddp, partial(in_lightning, limited=False)),
    "lightning, max_drift": partial(beside_ddp, partial(in_lightning, limited=True)),
}


@pytest.fixture(scope="module")
def results(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainers")
    return launch(2, selected(request, CASES), folder, imports=(*IMPORTS, "lightning"))


@pytest.mark.parametrize("name", CASES)
def test_it_trains_and_resumes_as_under_ddp(results, name):
    both = finished(results[name])
    assert_alike(*([each[engine] for each in both] for engine in ("fsdp", "ddp")))
