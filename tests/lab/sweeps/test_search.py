import pytest

from limpet.lab import read_experiment, read_results, report, sweep

SMALL = {"benchmark": "permuted-digits", "tasks": 2, "steps": 20, "hidden": [8], "seeds": [1, 2]}


def test_the_best_of_a_grid_on_validation_data_is_reported(tmp_path):
    table = {"rate": [1e-5, 3e-2, 1e-4], "buffer_size": [5, 50], "strengths": [1e-6, 1]}
    experiment = SMALL | {"methods": "replay", "tuning_seeds": 1, "method": {"replay": table}}
    row = sweep(experiment, tmp_path)["replay"]
    tuning = {run: each for run, each in row.records.items() if run.seed == 1}
    best = max(tuning, key=lambda run: tuning[run]["final_validation_accuracy"])
    assert (len(tuning), len(row.records), row.missing) == (12, 13, 0)
    assert row.chosen == {"rate": 3e-2, "buffer_size": best.value_of("buffer_size")}
    assert (row.strength, row.final.records[0]) == (best.strength, tuning[best])
    assert row.final.records[1]["settings"] == best.to_dict() | {"seed": 2}
    assert "the best rate is at an end of its grid" in row.remarks
    assert read_results(tmp_path).experiment == read_experiment(experiment)
    assert "rate=0.03" in report(tmp_path).read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("choices", "key", "values"),
    [
        ({"hidden": [8, 4], "damping": [1, 2, 3]}, "hidden", []),
        ({"hidden": [[8], [8, 4]]}, "hidden", [(8,), (8, 4)]),
        ({"hidden": "[[8], []]"}, "hidden", [(8,), ()]),
        ({"method.l2.rate": "1e-3,1e-2"}, "rate", [1e-3, 1e-2]),
        ({"epochs": [1, 2]}, "epochs", [1, 2]),
        ({"clip_norm": ["none", 1]}, "clip_norm", [None, 1]),
        ({"calibrate": [True, False]}, "calibrate", [True, False]),
        ({"rate": [0.1]}, "rate", []),
    ],
)
def test_which_lists_are_grids(choices, key, values):
    (entry,) = read_experiment(SMALL | {"methods": "l2"}, **choices).entries
    assert (entry.grid_values(key), entry.run_count) == (values, 2 * (len(values) or 1))


def test_a_grid_over_what_a_method_ignores_costs_it_no_runs():
    none, l2 = read_experiment(SMALL | {"methods": "none,l2", "decay": [0.5, 1]}).entries
    assert (none.run_count, l2.run_count) == (2, 4)


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"rate": []}, "empty list"),
        ({"rate": [1, -1]}, "rate must be greater than 0"),
        ({"tasks": [2, 3]}, "can't be chosen"),
        ({"rate": [1, 2], "validation": 0}, "validation must be above 0"),
    ],
)
def test_a_grid_that_cannot_be_searched_is_refused(choices, message):
    with pytest.raises(ValueError, match=message):
        read_experiment(SMALL | {"methods": "l2"} | choices)
