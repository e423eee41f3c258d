"""A method: keep a few inputs of each task, and hold the outputs that they had at its end.

The idea is that of Buzzega et al., "Dark Experience for General Continual Learning" (2020).
"""

import torch
from torch.nn.functional import mse_loss

from limpet.lab import Method


class DarkReplay(Method):
    summary = "Replays earlier inputs against the outputs that they had"
    options = {"kept_a_task": 20}

    def start(self):
        self.kept = []

    def added_loss(self, experience, inputs, labels, outputs):
        if not self.kept:
            return None
        old_inputs, old_outputs = map(torch.cat, zip(*self.kept, strict=True))
        rows = torch.randint(len(old_inputs), (len(inputs),), generator=self.generator)
        return self.strength * mse_loss(self.model(old_inputs[rows]), old_outputs[rows])

    @torch.no_grad()
    def consolidate(self, experience):
        rows = torch.randperm(len(experience.train), generator=self.generator)
        inputs, _ = experience.train.take(rows[: self.options["kept_a_task"]])
        self.kept.append((inputs, self.model(inputs)))

    def state_bytes(self):
        return sum(inputs.nbytes + outputs.nbytes for inputs, outputs in self.kept)
