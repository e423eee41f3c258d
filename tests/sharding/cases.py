"""What is done alike with a sharded model and a plain one. Each case returns what to compare."""

from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import limpet
from tests.helpers import data
from tests.sharding.world import whole

ESTIMATORS = {
    "diagonal": limpet.DiagonalFisher(),
    "empirical": limpet.DiagonalFisher("empirical"),
    "kronecker": limpet.KroneckerFisher(),
    "merged": limpet.KroneckerFisher(merge=True),
    # With as many columns as any side has, the factors do not depend on how the data is shared.
    "low rank": limpet.KroneckerFisher(rank=8),
    "mas": limpet.MemoryAware(),
    "identity": limpet.Identity(),
    "momentum": limpet.HessianFree(),
}


class Block(nn.Module):
    """The gate has one row, so every process but the first holds an empty shard of it."""

    def __init__(self, layer):
        super().__init__()
        self.norm, self.mix, self.gate = nn.LayerNorm(5), layer(5, 5), layer(5, 1)

    def forward(self, x):
        hidden = self.norm(x)
        return x + self.mix(hidden).tanh() * self.gate(hidden).sigmoid()


class Network(nn.Module):
    def __init__(self, layer=nn.Linear, classes=3):
        super().__init__()
        self.first = layer(4, 5)
        self.blocks = nn.ModuleList([Block(layer), Block(layer)])
        self.head = nn.Linear(5, classes)
        self.double()

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


class Adapted(nn.Linear):
    """A frozen layer with LoRA. The square ones store their weight transposed."""

    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.requires_grad_(False)
        self.transposed = inputs == outputs
        self.up = nn.Parameter(torch.randn(outputs, 2) / 4)
        self.down = nn.Parameter(torch.randn(2, inputs) / 4)

    def forward(self, x):
        base = x @ self.weight if self.transposed else F.linear(x, self.weight)
        return base + self.bias + 0.5 * (x @ self.down.T) @ self.up.T


def adapters(model):
    layers = (layer for layer in model.modules() if isinstance(layer, Adapted))
    return [
        limpet.Adapter(each.weight, each.up, each.down, 0.5, each.transposed) for each in layers
    ]


def network(lora=False, **options):
    return Network(Adapted if lora else nn.Linear, **options)


def penalty_on(model, estimator, **settings):
    lora = adapters if adapters(model) else None
    return limpet.Penalty(model, ESTIMATORS[estimator], strength=2.0, adapters=lora, **settings)


def weights(model):
    return whole(dict(model.state_dict()))


def train(world, model, penalty, optimizer=None, *, precondition=False):
    """Steps with the penalty in the loss, between forward and backward, and with `backward`."""
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    values = []
    for step in range(4):
        x, y = map(world.even, data(12))
        optimizer.zero_grad()
        loss = F.cross_entropy(model(x), y)
        if step % 2:
            values.append(penalty())
            (loss + 0.5 * values[-1]).backward()
        else:
            loss.backward()
            penalty.backward(0.5)
        if precondition:
            penalty.precondition(0.5)
        optimizer.step()
    return torch.stack(values)


def report(model, penalty):
    parts = ("anchor", "anchors", "values", "offset", "up", "down")
    anchors = [each.flatten() for key, each in penalty.state_dict().items() if key.endswith(parts)]
    return {
        "weights": weights(model),
        "value": penalty(),
        "shares": penalty.shares(),
        "importance": penalty.importance(),
        "tasks": penalty.tasks,
        "anchors": torch.cat(anchors).sort().values,  # layers are saved in the order measured
    }


def two_tasks(world, estimator, gather="auto", lora=False, fsdp=None, turn=False, **settings):
    model = network(lora)
    world.spread(model, model.blocks, **fsdp(model) if fsdp and world.size > 1 else {})
    penalty = penalty_on(model, estimator, decay=0.7, **settings)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
    train(world, model, penalty, optimizer)
    values = {}
    for task in range(2):
        x, y = data(9)
        model(x)  # after which the root's parameters look whole
        penalty.consolidate(iter(world.share(x, y)), optimizer=optimizer, gather=gather)
        values[task] = train(world, model, penalty, optimizer, precondition=turn)
    assert values[1].min() > 0
    return report(model, penalty) | values


def sharded_later(world, estimator, lora=False):
    """As under the Trainer: measured whole, and sharded when training starts."""
    model = network(lora)
    penalty = penalty_on(model, estimator, anchors="each")
    for _ in range(2):
        penalty.consolidate([data(9)])
        with torch.no_grad():
            for parameter in (p for p in model.parameters() if p.requires_grad):
                parameter += torch.randn_like(parameter) / 10
    world.spread(model, model.blocks)
    return {"values": train(world, model, penalty)} | report(model, penalty)


def saved_and_loaded(world, estimator, lora=False):
    """Saved by all processes, then loaded by all, and by each alone."""
    model, plain = network(lora), network(lora)
    world.spread(model, model.blocks)
    penalty = penalty_on(model, estimator, anchors="each")
    for _ in range(2):
        penalty.consolidate(world.share(*data(9)))
        train(world, model, penalty)
    path = Path(f"{estimator}-{lora}.safetensors")
    penalty.save(path)
    plain.load_state_dict(weights(model))
    loaded = [penalty_on(each, estimator, anchors="each") for each in (model, model, plain)]
    loaded[0].load(path)
    loaded[1].load_state_dict(penalty.state_dict())
    loaded[2].load(path)
    penalty_on(model, "identity").save(path)  # what was loaded does not rest on the file
    for each in loaded:
        torch.testing.assert_close(each(), penalty(), rtol=1e-12, atol=0)
    return report(model, loaded[0]) | {"plain": report(plain, loaded[2])}


def loaded_onto_a_wider_head(world, estimator):
    narrow, model = network(), network(classes=6)
    old = penalty_on(narrow, estimator)
    old.consolidate([data(9)])
    world.spread(model, model.blocks)
    penalty = penalty_on(model, estimator)
    penalty.load_state_dict(old.state_dict())
    return {"values": train(world, model, penalty)} | report(model, penalty)


def added_and_released(world, calibrate):
    model = network()
    anchors = {name: values + 0.1 for name, values in weights(model).items()}
    world.spread(model, model.blocks)
    penalty = penalty_on(model, "diagonal", calibrate=calibrate, anchors="each")
    batches = world.share(*data(9))
    sharded = limpet.importance(model, batches, limpet.MemoryAware(), gather="units")
    penalty.add(sharded, anchors=anchors, batches=batches)
    penalty.add(whole(sharded), batches=batches)
    penalty.release(["head.bias"])
    return {"given": sharded, "values": train(world, model, penalty)} | report(model, penalty)


def with_a_merged_adapter(world):
    """A dense Kronecker term has a copy of the base. The gate's changes in one process only."""
    model = network(lora=True)
    world.spread(model, model.blocks)
    penalty = penalty_on(model, "kronecker")
    penalty.consolidate(world.share(*data(9)))
    model.blocks[0].gate.weight.detach().mul_(1.5)
    return {"values": train(world, model, penalty)} | report(model, penalty)


def with_a_thawed_base(world):
    model = network(lora=True)
    world.spread(model, model.blocks)
    penalty = penalty_on(model, "low rank")
    penalty.consolidate(world.share(*data(9)))
    model.blocks[0].mix.weight.requires_grad_()
    return {"values": train(world, model, penalty)} | report(model, penalty)


def with_an_unused_unit(world):
    model = network()
    model.spare = Block(nn.Linear).double()
    world.spread(model, [list(model.blocks), model.spare])
    return limpet.importance(model, world.share(*data(9)), gather="units")


def on_a_part_of_a_unit(world):
    """The penalty's model holds no unit of its own, and the one around it has just run."""
    model = nn.Sequential(network(), nn.Identity())
    world.spread(model, model[0].blocks)
    optimizer, (x, y) = torch.optim.SGD(model.parameters(), lr=0.1), data(9)
    model(x)
    penalty = penalty_on(model[0], "kronecker")
    penalty.consolidate(world.share(x, y), gather="units")
    return {"values": train(world, model, penalty, optimizer)} | report(model, penalty)


def under_bfloat16(world, gather):
    """The curvature is that of the weights that train, not of the rounded ones that FSDP shows."""
    from torch.distributed.fsdp import MixedPrecisionPolicy

    model = network()
    world.spread(model, model.blocks, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    x, y = data(9)
    model(x).sum().backward()
    return limpet.importance(model, world.share(x, y), gather=gather)


def along_columns(model):
    from torch.distributed.tensor import Shard

    return {"shard_placement_fn": lambda p: Shard(1) if p.shape[1:] == (4,) else None}


def ignoring_some(model):
    """FSDP leaves their gradients alone, so they are averaged here."""
    from torch import distributed

    def averaged(gradient):
        distributed.all_reduce(gradient := gradient / distributed.get_world_size())
        return gradient

    model.head.bias.register_hook(averaged)
    return {"ignored_params": {model.head.bias}}


def kept_gathered(model):
    return {"reshard_after_forward": False}


QUICK = {
    "diagonal, by units": partial(two_tasks, estimator="diagonal", gather="units", anchors="each"),
    "kronecker": partial(two_tasks, estimator="kronecker"),
    "low rank, lora": partial(two_tasks, estimator="low rank", lora=True),
    "saved, diagonal, lora": partial(saved_and_loaded, estimator="diagonal", lora=True),
}

_BOTH = [
    (estimator, lora) for estimator in ("diagonal", "kronecker", "low rank") for lora in (0, 1)
]
EVERY = {
    **{name: partial(two_tasks, estimator=name) for name in ESTIMATORS},
    **{
        f"{name}, lora {lora}, {gather}, each": partial(
            two_tasks, estimator=name, lora=lora, gather=gather, anchors="each"
        )
        for name, lora in _BOTH
        for gather in ("model", "units")
    },
    **{
        f"{name}, calibrated, {gather}": partial(
            two_tasks, estimator=name, gather=gather, calibrate=True
        )
        for name, gather in [("kronecker", "model"), ("empirical", "units")]
    },
    **{
        f"{name}, preconditioned": partial(two_tasks, estimator=name, turn=True)
        for name in ("diagonal", "kronecker", "low rank")
    },
    "ignored": partial(two_tasks, estimator="kronecker", gather="units", fsdp=ignoring_some),
    "kept gathered": partial(two_tasks, estimator="kronecker", lora=True, fsdp=kept_gathered),
    **{
        f"{case.__name__}, {name}, lora {lora}": partial(case, estimator=name, lora=lora)
        for case in (sharded_later, saved_and_loaded)
        for name, lora in _BOTH
    },
    "wider, diagonal": partial(loaded_onto_a_wider_head, estimator="diagonal"),
    "wider, kronecker": partial(loaded_onto_a_wider_head, estimator="kronecker"),
    "added": partial(added_and_released, calibrate=False),
    "added, calibrated": partial(added_and_released, calibrate=True),
    "merged adapter": with_a_merged_adapter,
    "thawed base": with_a_thawed_base,
    "unused unit": with_an_unused_unit,
    "part of a unit": on_a_part_of_a_unit,
    "bfloat16, model": partial(under_bfloat16, gather="model"),
    "bfloat16, units": partial(under_bfloat16, gather="units"),
}
