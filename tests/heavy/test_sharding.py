"""`fully_shard` in three processes, whose shards are uneven, and in four as two copies of two."""

from functools import partial

import pytest
import torch

import limpet
from tests import reference
from tests.helpers import assert_same, data
from tests.sharding import cases
from tests.sharding.cases import EVERY, QUICK, network, penalty_on, two_tasks
from tests.sharding.drifts import DRIFTS
from tests.sharding.failures import FAILURES, assert_raised
from tests.sharding.limits import LIMITS, QUICK_LIMITS
from tests.sharding.world import assert_as_alone, finished, launch, selected

HYBRID = (
    QUICK
    | QUICK_LIMITS
    | {
        "lora, by units": partial(two_tasks, estimator="diagonal", lora=True, gather="units"),
        "calibrated": partial(two_tasks, estimator="kronecker", gather="units", calibrate=True),
        "columns": partial(
            two_tasks, estimator="kronecker", gather="units", fsdp=cases.along_columns
        ),
        "columns, saved": partial(two_tasks, estimator="diagonal", fsdp=cases.along_columns),
    }
)


def fisher(world):
    model = network()
    x, y = data(9)
    return limpet.importance(world.spread(model, model.blocks), world.share(x, y), gather="units")


def exchanges(world):
    """The most numbers in any one exchange of a step, and the bytes that this process holds."""
    model = network()
    world.spread(model, model.blocks)
    penalty = penalty_on(model, "diagonal")
    penalty.consolidate(world.share(*data(9)))
    found = {
        "bytes": penalty.state_bytes,
        "own": sum(p.to_local().nbytes for p in model.parameters()),
    }
    for name, step in {"backward": penalty.backward, "value": lambda: penalty().backward()}.items():
        with torch.profiler.profile(record_shapes=True) as profile:
            step()
        found[name] = [e.input_shapes for e in profile.events() if e.name.startswith("gloo:")]
    return found


@pytest.fixture(scope="module")
def three(request, tmp_path_factory):
    failures = {name: case for name, (case, _) in FAILURES.items()}
    everything = {"fisher": fisher, "exchanges": exchanges} | EVERY | DRIFTS | LIMITS | failures
    return launch(3, selected(request, everything), tmp_path_factory.mktemp("three"))


@pytest.fixture(scope="module")
def hybrid(request, tmp_path_factory):
    return launch(4, selected(request, HYBRID), tmp_path_factory.mktemp("hybrid"), replicas=2)


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", EVERY)
def test_three_processes_give_the_answer_of_one(three, name):
    assert_as_alone(EVERY[name], three[name])


@pytest.mark.parametrize("name", DRIFTS | LIMITS)
def test_drifts_and_limits_give_the_answer_of_one_process(three, name):
    assert_as_alone((DRIFTS | LIMITS)[name], three[name])


@pytest.mark.parametrize("name", HYBRID)
def test_hybrid_sharding_counts_each_copy_once(hybrid, name):
    assert_as_alone(HYBRID[name], hybrid[name])


@pytest.mark.parametrize("name", ["fisher"])
def test_the_fisher_by_units_is_the_brute_force_one(three, name):
    torch.manual_seed(0)
    expected = reference.fisher(network(), *data(9))
    for result in finished(three[name]):
        assert_same(result, expected)


@pytest.mark.parametrize("name", ["exchanges"])
def test_a_step_with_diagonals_exchanges_no_weight(three, name):
    parameters = len(list(network().parameters()))
    for result in finished(three[name]):
        assert result["backward"] == []
        assert result["value"] == [[[parameters]]]
        assert result["bytes"] == 2 * result["own"] + 8 * parameters  # and an offset each


@pytest.mark.parametrize("name", FAILURES)
def test_a_failure_in_one_process_ends_the_call_in_all(three, name):
    assert_raised(name, finished(three[name]))
