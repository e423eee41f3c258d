import pytest
import torch
from torch.distributions import Categorical, kl_divergence


@pytest.mark.parametrize(
    ("task_known", "heads"), [(True, [slice(0, 2), slice(2, 4)]), (False, [slice(0, 4)])]
)
def test_the_added_loss_is_the_divergence_on_the_earlier_outputs(course, task_known, heads):
    learner, experiences = course(
        "lwf", [6, 6, 6], task_known=task_known, strength=5, temperature=3
    )
    (lwf,) = learner.methods
    inputs, labels = experiences[2].train.take(slice(None))
    assert lwf.added_loss(experiences[0], inputs, labels, lwf.model(inputs)) is None
    learner.consolidate(experiences[1])
    before = lwf.model(inputs).detach()
    for step, batch in enumerate(learner.start_task(experiences[2])):
        learner.step(experiences[2], batch, step)
    now = lwf.model(inputs)
    divergences = [
        kl_divergence(Categorical(logits=before[:, h] / 3), Categorical(logits=now[:, h] / 3))
        for h in heads
    ]
    expected = 5 * 3**2 * torch.stack(divergences).mean()
    assert expected > 0
    found = lwf.added_loss(experiences[2], inputs, labels, now)
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=0)


def test_it_keeps_a_copy_of_the_trainable_weights_alone(course):
    learner, experiences = course("lwf", [6, 6])
    learner.methods[0].model[0].requires_grad_(False)
    learner.consolidate(experiences[0])
    assert learner.state_bytes() == 8 * (5 * 4 + 4)
