"""A likelihood of one's own: each output is the log rate of an exponential waiting time.

It takes no mask.
"""

from dataclasses import dataclass

import torch

from limpet.extend import Distribution, Likelihood


class WaitingTimes(Distribution):
    exact_passes = 1

    def __init__(self, prediction):
        self.prediction = prediction
        self.counted = torch.ones_like(prediction.outputs, dtype=torch.bool)  # (examples, 1)

    def exact(self):  # vectors whose outer products add up to the Fisher of the outputs
        yield torch.ones_like(self.outputs)

    def sample(self, generator):  # the score at a drawn target
        return 1 - torch.empty(self.outputs.shape).exponential_(generator=generator).to(
            self.outputs
        )

    def empirical(self):  # the score at the true one
        return 1 - self.outputs.detach().exp() * self.prediction.targets

    def loss(self):
        return (self.outputs.exp() * self.prediction.targets - self.outputs).sum()

    def counted_outputs(self):
        return self.outputs.detach()


@dataclass(frozen=True)
class Exponential(Likelihood):
    def bind(self, prediction):
        return WaitingTimes(prediction)
