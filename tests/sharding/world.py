"""Running one case on a sharded model in several processes, and on a plain one in one."""

import traceback
import warnings
from functools import partial

import pytest
import torch
from torch import distributed

from tests.processes import in_processes

FSDP = ("torch.distributed.fsdp", "torch.distributed.tensor", "torch._dynamo")


class Alone:
    """The one-process answer."""

    rank, size = 0, 1

    def spread(self, model, units=(), **options):
        return model

    def share(self, *tensors, size=3):
        return list(zip(*(tensor.split(size) for tensor in tensors), strict=True))

    def even(self, tensor):
        return tensor


class Sharded(Alone):
    def __init__(self, replicas=1):
        self.rank, self.size = distributed.get_rank(), distributed.get_world_size()
        shape = {"replicate": replicas} if replicas > 1 else {}
        shape["shard"] = self.size // replicas
        self.mesh = distributed.init_device_mesh(
            "cpu", tuple(shape.values()), mesh_dim_names=tuple(shape)
        )

    def spread(self, model, units=(), **options):
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor import DTensor

        for unit in (*units, model):
            fully_shard(unit, mesh=self.mesh, **options)
        taken = [p for p in model.parameters() if p not in options.get("ignored_params", ())]
        assert all(isinstance(parameter, DTensor) for parameter in taken)
        assert sum(p.to_local().numel() for p in taken) < sum(p.numel() for p in taken)
        return model

    def share(self, *tensors, size=3):
        """The first process has two examples, the last the rest, and those between have none."""
        own = {0: slice(2), self.size - 1: slice(2, None)}.get(self.rank)
        return [] if own is None else super().share(*(t[own] for t in tensors), size=size)

    def even(self, tensor):
        return tensor.chunk(self.size)[self.rank]


def whole(values):
    """Copies, with each sharded tensor gathered."""
    if isinstance(values, dict):
        return {key: whole(value) for key, value in values.items()}
    if not isinstance(values, torch.Tensor):
        return values
    return (values.full_tensor() if hasattr(values, "full_tensor") else values).detach().clone()


def failure(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


def _run(cases, replicas, rank):
    warnings.filterwarnings("ignore", "FSDP2-wrapped module")
    world, results = Sharded(replicas), {}
    for name, case in cases.items():
        torch.manual_seed(0)
        try:
            results[name] = whole(case(world))
        except Exception:
            results[name] = traceback.format_exc()
            print(f"{name}, in process {rank}:\n{results[name]}")
    return results


def launch(count, cases, folder, *, replicas=1, imports=()):
    """Each case's result in each process, from one launch."""
    run = partial(_run, cases, replicas)
    results = in_processes(count, run, folder, imports=(*FSDP, *imports))
    return {name: [result[name] for result in results] for name in cases}


def selected(request, cases):
    """The cases that the chosen tests ask this fixture for, so that `-k` shortens a launch."""
    tests = (test for test in request.session.items if request.fixturename in test.fixturenames)
    names = {test.callspec.params["name"] for test in tests if test.module is request.module}
    return {name: case for name, case in cases.items() if name in names}


def finished(results):
    for result in results:
        if isinstance(result, str):
            pytest.fail(result, pytrace=False)
    return results


def assert_as_alone(case, results, tolerance=1e-7):
    torch.manual_seed(0)
    expected = whole(case(Alone()))
    for result in finished(results):
        _assert_alike(result, expected, tolerance, "the result")


def _assert_alike(actual, expected, tolerance, where):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys(), where
        for key in expected:
            _assert_alike(actual[key], expected[key], tolerance, f"{where}[{key!r}]")
    elif isinstance(expected, torch.Tensor | float):
        torch.testing.assert_close(
            actual, expected, rtol=tolerance, atol=tolerance / 1e3, msg=lambda m: f"{where}: {m}"
        )
    else:
        assert actual == expected, where
