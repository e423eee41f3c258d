"""What a run needs before its first step: the source of its tasks, and its network."""

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from limpet.errors import BadValueError, MismatchError
from limpet.lab.benchmarks import Benchmark
from limpet.lab.benchmarks.finding import find_benchmark
from limpet.lab.benchmarks.loading import TaskSet
from limpet.lab.benchmarks.own_data import OwnData
from limpet.lab.methods.finding import find_method
from limpet.lab.networks import built_in
from limpet.lab.networks.backbone import build_backbone
from limpet.lab.networks.own_model import build_own_model
from limpet.lab.runs.devices import explaining_lack_of_memory
from limpet.lab.settings import Settings


def source_of(settings: Settings, data: OwnData | None) -> Benchmark | OwnData:
    """Once the data and the code are known to be those that the record will name."""
    if settings.data != (None if data is None else data.digest):
        raise BadValueError(
            "Give `run`, as data=, the OwnData that these settings were resolved for."
        )
    _require_same(settings.method, find_method(settings.method).code, settings.method_code)
    if data is not None:
        return data
    found = find_benchmark(settings.benchmark)
    _require_same(settings.benchmark, found.code, settings.benchmark_code)
    return found.benchmark


@contextmanager
def seeded_model(
    task_set: TaskSet, settings: Settings, device: torch.device
) -> Iterator[nn.Module]:
    """The run's network. Torch's global generators follow the seed until the block ends."""
    sample = task_set.tasks[0].train.take(slice(2))[0]
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus), explaining_lack_of_memory():
        torch.default_generator.manual_seed(settings.seed)
        for gpu in gpus:  # a user's model may draw there, for dropout
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(settings.seed)
        if settings.backbone is None or task_set.dataset.holds_features:
            yield _network(task_set, settings, sample)
        else:
            backbone = build_backbone(settings, task_set.dataset, device)
            if settings.lora_rank:
                backbone.add_lora(settings.lora_rank)
            with torch.no_grad():
                features = backbone(sample)
            head = _network(task_set, settings, features)
            yield nn.Sequential(OrderedDict(backbone=backbone, head=head))


def _network(task_set: TaskSet, settings: Settings, sample: torch.Tensor) -> nn.Module:
    """All that there is, or the head on a backbone."""
    if settings.model is not None:
        return build_own_model(settings.model, settings, sample, task_set.outputs)
    name = task_set.benchmark.network if settings.backbone is None else "mlp"
    network = built_in.network_for(name, sample.shape[1:], settings.hidden, task_set.outputs)
    return network.to(sample.device)


def _require_same(name: str, found: str | None, wanted: str | None) -> None:
    if found != wanted:
        raise MismatchError(
            f"The code of {name!r} differs from the code that these settings were made with. "
            "Resolve them again; on a cluster, give the workers the same code and restart them."
        )
