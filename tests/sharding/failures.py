"""What goes wrong in one process of a sharded model. Each case returns what this process raised."""

from functools import partial
from unittest import mock

import torch
from torch import distributed, nn

import limpet
from limpet.distributed import processes
from limpet.errors import BadValueError, MismatchError, MissingFileError, NotFiniteError
from tests.helpers import data
from tests.sharding.cases import network, penalty_on, train
from tests.sharding.world import failure


def _ready(world, estimator="diagonal", lora=False):
    model = network(lora)
    world.spread(model, model.blocks)
    return model, penalty_on(model, estimator)


def _survived(world, model, penalty, message):
    """The model still trains under FSDP, and the penalty can still be made."""
    assert penalty.tasks == 0
    penalty.consolidate(world.share(*data(9)))
    assert train(world, model, penalty).min() > 0
    return {"message": message}


def bad_label(world, gather):
    """In the second batch, when the others are in the middle of a pass or have finished."""
    model, penalty = _ready(world)
    x, y = data(9)
    batches = [(x, y), (x, y + 9)] if world.rank == 1 else [(x, y)] * 3 * (world.rank == 0)
    return _survived(world, model, penalty, failure(penalty.consolidate, batches, gather=gather))


def error_inside_a_unit(world):
    model, penalty = _ready(world)
    with model.blocks[1].mix.register_forward_hook(lambda *_: 1 / (world.rank - 1) and None):
        message = failure(penalty.consolidate, [data(9)], gather="units")
    return _survived(world, model, penalty, message)


def nan_in_one_shard(world):
    model, penalty = _ready(world, "identity")
    if world.rank == 1:
        model.first.bias.detach().to_local()[0] = torch.nan
    return {"message": failure(penalty.consolidate, [])}


def base_changed_in_one_shard(world):
    model, penalty = _ready(world, "low rank", lora=True)
    penalty.consolidate(world.share(*data(9)))
    if world.rank == 1:
        model.first.weight.to_local().add_(1)
    return {"message": failure(penalty.backward)}


def nowhere_to_save(world):
    _, penalty = _ready(world)
    penalty.consolidate(world.share(*data(9)))
    return {"message": failure(penalty.save, "no/such/folder")}


def a_path_each(world):
    return {"message": failure(_ready(world)[1].save, f"{world.rank}.safetensors")}


def a_file_missing_in_one(world):
    _, penalty = _ready(world)
    penalty.save("empty.safetensors")
    return {"message": failure(penalty.load, "missing" if world.rank == 1 else "empty.safetensors")}


def saved_by_the_first_alone(world, call):
    _, penalty = _ready(world)
    penalty.consolidate(world.share(*data(9)))
    save = partial(penalty.save, "alone.safetensors") if call == "save" else penalty.state_dict
    with mock.patch.object(processes, "PATIENCE", 0.05):
        message = failure(save) if world.rank == 0 else "not called"
    distributed.barrier()
    save()
    return {"message": message}


def hessian_by_units(world):
    _, penalty = _ready(world, "momentum")
    return {"message": failure(penalty.consolidate, [data(9)], gather="units")}


def second_derivative(world):
    model, penalty = _ready(world)
    penalty.consolidate(world.share(*data(9)))
    return {"message": failure(torch.autograd.grad, penalty(), model.head.bias, create_graph=True)}


def merging(world):
    model, penalty = _ready(world)
    return {"message": failure(limpet.merge, model, [penalty, penalty])}


def tensor_parallel(world):
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    model = nn.Sequential(nn.Linear(4, 12))
    penalty = limpet.Penalty(model, limpet.Identity(), strength=1.0)
    penalty.consolidate([])
    parallelize_module(model, world.mesh, {"0": ColwiseParallel()})
    assert failure(penalty.backward) == failure(limpet.importance, model, [data()])
    return {"message": failure(penalty)}


def first_fsdp(world):
    from torch.distributed.fsdp import FullyShardedDataParallel

    model = FullyShardedDataParallel(network(), device_id=torch.device("cpu"))
    return {"message": failure(limpet.importance, model, [data()])}


def _from(rank, kind, cause=""):
    built_in = next(each for each in kind.__mro__ if each.__module__ == "builtins")
    told = f"ProcessError: Process {rank} of the group failed, with {built_in.__name__}: {cause}"
    return {rank: f"{kind.__name__}: {cause}", None: told}


# Each case, with the start of its message by rank. None stands for every other rank.
FAILURES = {
    "label, model": (partial(bad_label, gather="model"), _from(1, BadValueError)),
    "label, units": (partial(bad_label, gather="units"), _from(1, BadValueError)),
    "inside a unit": (error_inside_a_unit, _from(1, ZeroDivisionError)),
    "nan": (nan_in_one_shard, _from(1, NotFiniteError, "The parameter 'first.bias' holds NaN")),
    "base": (base_changed_in_one_shard, _from(1, MismatchError, "The base weight 'first.weight'")),
    "folder": (nowhere_to_save, _from(0, MissingFileError, "no/such/folder could not be saved")),
    "paths": (a_path_each, {None: "MismatchError: Processes 0 and 1 differ in the path"}),
    "missing": (a_file_missing_in_one, _from(1, MissingFileError, "There is no file missing")),
    **{
        f"{call} alone": (
            partial(saved_by_the_first_alone, call=call),
            {0: "ProcessError: Process 0 has waited 0.05 seconds", None: "not called"},
        )
        for call in ("save", "state_dict")
    },
    "hessian": (hessian_by_units, {None: "UnsupportedError: HessianFree measures all weights"}),
    "twice": (second_derivative, {None: "UnsupportedError: On a sharded model the penalty's"}),
    "merging": (merging, {None: "UnsupportedError: The model is sharded (FSDP2)"}),
    "tensor parallelism": (
        tensor_parallel,
        {None: "UnsupportedError: The parameter '0.weight' is sharded (tensor parallelism)"},
    ),
    "fsdp1": (first_fsdp, {None: "UnsupportedError: The model is sharded (FSDP1)"}),
}


def assert_raised(name, results):
    starts = FAILURES[name][1]
    for rank, result in enumerate(results):
        assert result["message"].startswith(starts.get(rank, starts[None])), result["message"]
