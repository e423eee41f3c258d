"""The data of the release's sweep on own data."""

import numpy as np

SWEEPS = ("digits", "own")


def arrays(names):
    labels = np.arange(120) % len(names)
    inputs = (np.arange(720).reshape(120, 6) ** 2 % 97).astype(np.uint8)
    inputs[np.arange(120), labels] += 150
    return {"x": inputs.reshape(120, 2, 3), "y": np.array(names)[labels]}


def write_own_data(folder):
    np.savez(folder / "data.npz", **arrays(["10", "2", "Dog", "dog", "cat ", "nan"]))


def outcome(results):
    """Each row's chosen strength, and the accuracy matrices of its reported runs."""
    return {
        row.name: {
            "strength": row.strength,
            "accuracy": [record["accuracy"] for record in row.final.records],
        }
        for row in results.methods
    }
