"""The recipes of the docs do what they say."""

import re

import torch
from torch import nn
from torch.nn import functional as F

import limpet
from tests.pages import ROOT


def test_new_classes_on_a_frozen_backbone_give_joint_least_squares():
    page = (ROOT / "docs/recipes.md").read_text(encoding="utf-8")
    recipe = re.search(r"on a frozen backbone\n.*?```python\n(.*?)```", page, re.DOTALL)[1]
    exec(recipe, names := {"torch": torch, "nn": nn, "F": F, "limpet": limpet})
    x, y = F.pad(names["features"], (0, 1), value=1), F.one_hot(names["labels"]).float()
    decay = F.pad(torch.full((20,), 0.1), (0, 1)).diag()
    joint = torch.linalg.solve(x.T @ x / 30 + decay, x.T @ y / 30)
    torch.testing.assert_close(names["head"](names["features"]), x @ joint, rtol=0, atol=5e-3)
