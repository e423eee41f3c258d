import torch
from torch.nn.functional import cross_entropy


def test_every_earlier_example_is_as_likely_to_be_kept(course):
    learner, experiences = course("replay", [2, 10, 4], buffer_size=4)
    (replay,) = learner.methods
    counts = torch.zeros(16)
    for _ in range(1000):
        replay.start()
        for experience in experiences:
            replay.consolidate(experience)
        inputs, labels = replay._buffer
        numbers = (16 * inputs[:, 0]).long()
        assert len(numbers.unique()) == 4
        assert torch.equal(labels % 2, numbers % 2)
        counts[numbers] += 1
    assert (counts - 250).abs().max() < 4 * (1000 * 0.25 * 0.75) ** 0.5
    assert learner.state_bytes() == 4 * (3 * 8 + 8)


def test_a_kept_example_is_judged_by_its_own_head(course):
    learner, experiences = course("replay", [1, 6], strength=3)
    (replay,) = learner.methods
    learner.consolidate(experiences[0])
    inputs, labels = experiences[0].train.take(slice(None))
    expected = 3 * cross_entropy(replay.model(inputs)[:, :2], labels)
    torch.testing.assert_close(replay.added_loss(experiences[1], None, None, None), expected)
