"""MNIST (LeCun, Cortes and Burges)."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from limpet.lab.data.dataset import Dataset
from limpet.lab.data.files import damaged, download, find
from limpet.lab.data.idx import read_idx

URL = "https://ossci-datasets.s3.amazonaws.com/mnist/"
SHA256 = {
    "train-images-idx3-ubyte": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
    "train-labels-idx1-ubyte": "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
    "t10k-images-idx3-ubyte": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
    "t10k-labels-idx1-ubyte": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
}


def load_mnist(data_dir: Path | None) -> Dataset:
    return Dataset(*_read("train", data_dir), *_read("t10k", data_dir), classes=10, scale=255.0)


def _read(part: str, data_dir: Path | None) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    images_path = _locate(f"{part}-images-idx3-ubyte", data_dir)
    labels_path = _locate(f"{part}-labels-idx1-ubyte", data_dir)
    images, labels = read_idx(images_path, 3), read_idx(labels_path, 1)
    if images.shape[1:] != (28, 28):
        raise damaged(images_path, f"its images have the shape {images.shape[1:]}, not (28, 28)")
    if len(labels) != len(images):
        raise damaged(
            labels_path, f"it has {len(labels)} labels for {len(images)} images in {images_path}"
        )
    if labels.max() > 9:
        raise damaged(labels_path, f"it holds the label {labels.max()}, which is no digit")
    return images.reshape(len(images), -1), labels


def _locate(name: str, data_dir: Path | None) -> Path:
    if data_dir is None:
        return download(f"{URL}{name}.gz", SHA256[name], "MNIST/raw")
    dotted = name.replace("-idx", ".idx")  # as some unzipping programs name it
    return find(data_dir, ["MNIST/raw", "raw", "MNIST", "."], [name, f"{name}.gz", dotted])
