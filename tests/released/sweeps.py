"""The data of the release's sweep on own data, and the other cuts whose digests are kept."""

import numpy as np

from limpet.lab import OwnData

SWEEPS = ("digits", "own")


def arrays(names):
    labels = np.arange(120) % len(names)
    inputs = (np.arange(720).reshape(120, 6) ** 2 % 97).astype(np.uint8)
    inputs[np.arange(120), labels] += 150
    return {"x": inputs.reshape(120, 2, 3), "y": np.array(names)[labels]}


def write_own_data(folder):
    np.savez(folder / "data.npz", **arrays(["10", "2", "Dog", "dog", "cat ", "nan"]))


def own_cuts():
    numbers, others = arrays([3, 5, 8, 13]), arrays([20, 21])
    floats = {"x": numbers["x"].astype(np.float64) / 4, "y": np.eye(4)[np.arange(120) % 4]}
    return {
        "shuffled": OwnData(numbers, classes_per_task=2, shuffle_classes=True, scale=100),
        "one-hot": OwnData(floats, classes_per_task=2, scenario="class-incremental"),
        "permuted": OwnData(arrays(["", "b", "a"]), permute=True),
        "files": OwnData([numbers, others], test_files=[numbers, others]),
        "disjoint files": OwnData([numbers, others], scenario="class-incremental"),
        "domains": OwnData([numbers, arrays([5, 21])], scenario="domain-incremental"),
    }


def outcome(results):
    """Each row's chosen strength, and the accuracy matrices of its reported runs."""
    return {
        row.name: {
            "strength": row.strength,
            "accuracy": [record["accuracy"] for record in row.final.records],
        }
        for row in results.methods
    }
