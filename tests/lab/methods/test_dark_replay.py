import pytest
import torch
from torch.nn.functional import cross_entropy


def test_the_loss_is_that_of_the_stored_logits_and_labels(course):
    choices = {"strength": 3, "alpha": 0.2, "beta": 0.7, "buffer_size": 1, "train_classes": "all"}
    learner, (first, second) = course("der", [4, 4], task_known=False, **choices)
    (method,), (inputs, labels) = learner.methods, first.train.take(slice(1))
    stored = torch.randn(1, 4).double()
    assert method.added_loss(first, inputs, labels, stored) is None
    now = method.model(inputs)
    expected = 3 * (0.2 * (now - stored).square().mean() + 0.7 * cross_entropy(now, labels))
    found = method.added_loss(second, *second.train.take(slice(1)), stored + 1)
    torch.testing.assert_close(found, expected)


def test_every_example_is_as_likely_to_be_kept(course):
    learner, (experience,) = course("der", [24], buffer_size=6, batch_size=2)
    (method,), kept = learner.methods, torch.zeros(24)
    for _ in range(300):
        method.start()
        for inputs, labels in experience.in_order(8):
            method.added_loss(experience, inputs, labels, inputs[:, :2])
        state = method.state_dict()
        assert torch.equal(state["logits"], state["inputs"][:, :2])
        kept[(16 * state["inputs"][:, 0]).long()] += 1
    assert (kept / 300).tolist() == pytest.approx([6 / 24] * 24, abs=0.08)
