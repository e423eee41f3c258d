"""A policy that returns a distribution, measured on the states that it visited."""

import torch
from torch import nn
from torch.distributions import Independent, Normal

import limpet


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))
        self.log_std = nn.Parameter(torch.zeros(2))

    def forward(self, states):
        return Independent(Normal(self.mean(states), self.log_std.exp()), 1)


model, batches = Policy(), torch.randn(12, 4).split(6)
penalty = limpet.Penalty(model, limpet.DiagonalFisher(), strength=100.0)
penalty.consolidate(batches)
