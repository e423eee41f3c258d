"""One small launch. tests/heavy has the rest, in more processes."""

import pytest

from tests.sharding import cases
from tests.sharding.failures import FAILURES, assert_raised
from tests.sharding.limits import QUICK_LIMITS
from tests.sharding.world import assert_as_alone, finished, launch

QUICK = cases.QUICK | QUICK_LIMITS


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    failure = {"failure": FAILURES["label, units"][0]}
    return launch(2, QUICK | failure, tmp_path_factory.mktemp("sharded"))


@pytest.mark.parametrize("name", QUICK)
def test_a_sharded_model_gives_the_answer_of_one_process(results, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert_as_alone(QUICK[name], results[name])


def test_a_failure_in_one_process_ends_the_call_in_both(results):
    assert_raised("label, units", finished(results["failure"]))
