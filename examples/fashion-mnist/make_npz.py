"""Save Fashion-MNIST's four gzipped IDX files as one fashion.npz, beside this script.

python make_npz.py /usr/share/datasets/fashion-mnist
"""

import argparse
import gzip
from pathlib import Path

import numpy as np

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path, help="holds train-images-idx3-ubyte.gz and the others")
folder = parser.parse_args().folder


def read(name: str, header_bytes: int) -> np.ndarray:
    path = folder / f"{name}-ubyte.gz"
    if not path.is_file():
        parser.error(f"there is no {path}")
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)


np.savez(
    Path(__file__).with_name("fashion.npz"),
    x_train=read("train-images-idx3", 16).reshape(-1, 1, 28, 28),
    y_train=read("train-labels-idx1", 8),
    x_test=read("t10k-images-idx3", 16).reshape(-1, 1, 28, 28),
    y_test=read("t10k-labels-idx1", 8),
)
