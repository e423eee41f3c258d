"""An estimator with a structure of its own, and the method that trains under it."""

from dataclasses import dataclass, replace

import torch

from limpet.extend import Curvature, Estimator, Term, example_gradients
from limpet.lab import Method


@dataclass(frozen=True, eq=False)
class Blocks(Term):
    """On one weight: a full matrix for each row, and nothing between rows."""

    blocks: torch.Tensor  # (rows, width, width)

    def multiply(self, changes):
        rows = self.flatten(changes).view(len(self.blocks), -1, 1)
        return self.unflatten((self.blocks @ rows).flatten())

    def diagonal(self):
        return self.unflatten(self.blocks.diagonal(dim1=1, dim2=2).flatten())

    def scaled(self, factor):
        return replace(self, blocks=factor * self.blocks)

    def absorb(self, newer):
        return replace(self, blocks=self.blocks + newer.blocks)


class UnitFisher(Estimator):
    def estimate(self, task):
        sums, examples = {}, 0
        for chunk in example_gradients(task, "sample"):
            examples += chunk.examples
            for gradients in chunk:
                for name, values in gradients.items():
                    rows = values.reshape(*values.shape[:2], -1).transpose(0, 1)
                    sums[name] = sums.get(name, 0) + rows.mT @ rows
        shapes = {name: {name: tuple(task.parameters[name].shape)} for name in sums}
        return Curvature([Blocks(shapes[name], sums[name] / examples) for name in sums])

    def describe(self):
        return "The sampled Fisher, in full among the weights that enter a unit, on one process."


class UnitEWC(Method):
    summary = "EWC with a block of the Fisher for each unit"

    def estimator(self):
        return UnitFisher()
