import pytest

from limpet.lab import resolve, run

SHORT = {"tasks": 2, "steps": 10, "hidden": 8, "rate": 0.02}


def outcome(method, **choices):
    record = run(resolve("permuted-digits", method, **SHORT, **choices))
    return record["accuracy"], record["state_bytes"]


@pytest.mark.parametrize("baseline", ["lwf", "replay"])
def test_a_baseline_and_a_penalty_each_act_in_a_join_as_they_do_alone(tuned, baseline):
    joined, few = f"{baseline}+ewc-sample", {"max_examples": 40}
    alone, own_bytes = outcome(baseline, strength=2)
    penalised, penalty_bytes = outcome("ewc-sample", strength=50, **few)
    assert outcome(joined, other_strengths=2, strength=0, **few)[0] == alone
    assert outcome(joined, other_strengths=0, strength=50, **few)[0] == penalised
    both, all_bytes = outcome(joined, other_strengths=2, strength=50, **few)
    assert both not in (alone, penalised)
    assert all_bytes == own_bytes + penalty_bytes


def test_joined_methods_take_the_strengths_that_they_have_alone(tuned):
    tuned["split-mnist"] = {"lwf": [{"strength": 7}], "si": [{"strength": 9}]}
    settings = resolve("split-mnist", "SI + lwf+replay", buffer_size="1e3")
    assert settings.method == "lwf+replay+si"
    assert (settings.other_strengths, settings.strength) == ((7, 1), 9)
    assert settings.to_dict()["options"] == {"buffer_size": 1000, "temperature": 2}


@pytest.mark.parametrize(
    ("method", "choices", "message"),
    [
        ("si+ewc-exact", {}, "two penalties"),
        ("lwf+lwf", {}, "a method twice"),
        ("lwf+si", {"other_strengths": "1,2"}, "takes 1"),
        ("replay", {"buffer_size": 0}, "buffer_size must be greater than or equal to 1"),
        ("replay", {"buffer_size": 2.5}, "buffer_size must be a valid integer"),
        ("replay", {"bufer_size": 2}, "Did you mean 'buffer_size'"),
    ],
)
def test_what_makes_no_sense_is_refused(method, choices, message):
    with pytest.raises(ValueError, match=message):
        resolve("split-mnist", method, **choices)
