import copy

import numpy as np
import torch

from limpet.lab import Method


def test_a_methods_memory_is_counted_once_and_without_the_network():
    method = Method()
    method.model = torch.nn.Linear(3, 2)
    method.weights = list(method.model.parameters())
    assert method.state_bytes() == 0
    method.teacher, anchor = copy.deepcopy(method.model), torch.zeros(5)
    method.kept = {"anchors": [anchor, anchor], "counts": np.zeros(2)}
    assert method.state_bytes() == 4 * (6 + 2) + 4 * 5 + 8 * 2
