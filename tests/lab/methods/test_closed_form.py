import numpy as np
import pytest
import torch
from sklearn.linear_model import Ridge
from sklearn.neighbors import NearestCentroid

from limpet.lab import OwnData, resolve, run


def learned(course, method, **choices):
    learner, experiences = course(method, [30, 17, 12], task_known=False, **choices)
    for experience in experiences[:2]:
        assert list(learner.start_task(experience)) == []
        learner.end_task(experience)
    parts = [each.train.take(slice(None)) for each in experiences[:2]]
    return learner.methods[0], *map(torch.cat, zip(*parts, strict=True))


def test_nearest_mean_predicts_as_scikit_learn_does_on_all_tasks_at_once(course):
    method, inputs, labels = learned(course, "nearest-mean")
    fresh = 2 * torch.randn(200, 3).double()
    expected = NearestCentroid().fit(inputs.numpy(), labels.numpy()).predict(fresh.numpy())
    assert method.model(fresh).argmax(1).tolist() == expected.tolist()


def test_ridge_scores_as_scikit_learn_does_on_all_tasks_at_once(course):
    method, inputs, labels = learned(course, "ridge", random_features=20, regularization=0.1)
    hidden = (inputs @ method._state[0]).relu().numpy()
    fitted = Ridge(0.1 * (hidden**2).sum(0).mean(), fit_intercept=False)
    expected = fitted.fit(hidden, np.eye(4)[labels]).predict(hidden)
    scores = method.model(inputs).numpy()
    np.testing.assert_allclose(scores[:, :4], expected, atol=1e-9)
    assert scores[:, 4:].max() < expected.min()


def first_three():
    layer = torch.nn.Linear(6, 3, bias=False)
    layer.weight.data = torch.eye(3, 6)
    return torch.nn.Sequential(torch.nn.Flatten(), layer)


@pytest.mark.parametrize("frozen", [True, False])
def test_they_classify_a_backbones_features(blobs, frozen):
    data = OwnData({"x": blobs[0], "y": blobs[1]}, classes_per_task=2, scenario="class-incremental")
    settings = resolve(data, "nearest-mean", backbone=first_three, freeze_backbone=frozen)
    record = run(settings, data=data)
    assert (record["final_accuracy"] > 90, record["state_bytes"]) == (True, 4 * 3 * 4)


def test_they_join_no_other_method():
    with pytest.raises(ValueError, match="Run each by itself"):
        resolve("split-mnist", "ridge+ewc-exact")
