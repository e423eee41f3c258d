"""A benchmark: the 8×8 digits, given another quarter turn for each task."""

import numpy as np

from limpet.lab import Benchmark


class TurnedDigits(Benchmark):
    summary = "Digits under four quarter turns, in an order that the seed draws; one head"
    scenario = "domain-incremental"
    dataset = "digits"
    protocol = {"tasks": 4, "epochs": 10, "hidden": [40], "batch_size": 64, "rate": 0.01}

    def tasks(self, settings, data_dir):
        arrays = self.arrays(data_dir)

        def turned(key, turns):
            return np.rot90(arrays[key].reshape(-1, 8, 8), turns, axes=(1, 2))

        return [
            {**arrays, "x": turned("x", turns), "x_test": turned("x_test", turns)}
            for turns in np.random.default_rng(settings.seed).permutation(4)
        ]
