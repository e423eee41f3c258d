"""The data sets, by name. Each reader takes the user's folder, or None to download."""

from collections.abc import Callable
from pathlib import Path

from limpet.lab.data.cifar import load_cifar10, load_cifar100
from limpet.lab.data.dataset import Dataset
from limpet.lab.data.digits import load_digits
from limpet.lab.data.mnist import load_mnist

DATASETS: dict[str, Callable[[Path | None], Dataset]] = {
    "mnist": load_mnist,
    "cifar10": load_cifar10,
    "cifar100": load_cifar100,
    "digits": lambda _: load_digits(),
}
