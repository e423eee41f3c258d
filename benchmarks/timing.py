"""Side-by-side timing, and the workloads that the benchmarks share."""

import argparse
import platform
import statistics
import time
from collections.abc import Callable, Iterable, Mapping

import torch
from torch import nn
from torch.nn import functional as F

from limpet.lab.networks.built_in import mlp, reduced_resnet18

Work = Callable[[], object]
Batch = tuple[torch.Tensor, torch.Tensor]


def parse(description: str, parts: Iterable[str]) -> argparse.Namespace:
    """Read the usual arguments, and print what the figures will have been measured on."""
    parts = list(parts)
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    torch.set_flush_denormal(True)
    on_gpu = arguments.device.type == "cuda"
    hardware = torch.cuda.get_device_name(arguments.device) if on_gpu else platform.machine()
    print(f"{hardware}, {torch.get_num_threads()} threads, torch {torch.__version__}")
    return arguments


def seconds(work: Work) -> float:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    start = time.perf_counter()
    work()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def ratios(
    baseline: Work, contenders: Mapping[str, Work], rounds: int, warm_up: bool = True
) -> dict[str, float]:
    """The median time of each over the baseline's. They take turns, after one round to warm up."""
    everything = [baseline, *contenders.values()]
    times = [[seconds(work) for work in everything] for _ in range(warm_up + rounds)][-rounds:]
    return {
        name: statistics.median(row[column] / row[0] for row in times)
        for column, name in enumerate(contenders, start=1)
    }


def in_batches(data: Batch, size: int) -> list[Batch]:
    return list(zip(data[0].split(size), data[1].split(size), strict=True))


def gradient_pass(model: nn.Module, batches: list[Batch]) -> Work:
    """The unit of cost: one forward and one backward over the same data."""

    def work() -> None:
        for inputs, labels in batches:
            model.zero_grad()
            F.cross_entropy(model(inputs), labels).backward()

    return work


def dense_workload(classes: int, examples: int, device: torch.device) -> tuple[nn.Module, Batch]:
    model = mlp(784, (400, 400), classes).to(device).eval()
    return model, (
        torch.rand(examples, 784).to(device),
        torch.randint(classes, (examples,)).to(device),
    )


def resnet_workload(classes: int, examples: int, device: torch.device) -> tuple[nn.Module, Batch]:
    model = reduced_resnet18(outputs=classes).to(device).eval()
    images = torch.randn(examples, 3, 32, 32).to(device)
    return model, (images, torch.randint(classes, (examples,)).to(device))
