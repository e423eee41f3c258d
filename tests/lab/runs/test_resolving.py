import json
import pickle
from pathlib import Path

import pytest

from limpet.lab import Settings, resolve
from limpet.lab.benchmarks import BENCHMARKS
from limpet.lab.methods import METHODS
from limpet.lab.runs.tuning import shipped_entries
from limpet.lab.settings import MEANINGS


@pytest.mark.parametrize("benchmark_name", BENCHMARKS)
def test_settings_survive_json_and_pickle(benchmark_name):
    for method in METHODS:
        settings = resolve(benchmark_name, method)
        restored = Settings(**json.loads(json.dumps(settings.to_dict())))
        assert restored == settings == pickle.loads(pickle.dumps(settings))
        assert hash(restored) == hash(settings)


@pytest.mark.parametrize(
    ("name", "protocol"),
    [
        ("split-mnist", (5, None, 2000, (400, 400), 128, 0.9, False, "latest", "current")),
        ("split-cifar10", (5, None, 2000, (20, 40, 80, 160), 256, 0.9, False, "latest", "current")),
        ("permuted-mnist", (50, 10, None, (100, 100), 64, 0.9, False, "each", "all")),
        ("disjoint-mnist", (2, 10, None, (100, 100), 250, 0.9, False, "each", "current")),
        ("single-head-mnist", (5, 10, None, (100, 100), 64, 0.9, False, "each", "current")),
    ],
)
def test_defaults_are_the_published_protocol(tuned, name, protocol):
    settings = resolve(name, "ewc-exact")
    keys = "tasks epochs steps hidden batch_size momentum restart_optimizer anchors train_classes"
    assert tuple(getattr(settings, key) for key in keys.split()) == protocol
    assert (settings.optimizer, settings.rate, settings.validation) == ("adam", 0.001, 0)
    assert resolve(name, "hf-momentum").anchors == "latest"


def test_each_layer_overrides_the_one_below(tuned):
    pair = ("permuted-mnist", "kronecker-tuned")
    own_rate = METHODS[pair[1]].defaults["rate"]
    assert (resolve(*pair).rate, resolve(*pair).strength_source) == (own_rate, "guess")
    tuned[pair[0]] = {pair[1]: [{"rate": 0.01, "strength": 7}]}
    settings = resolve(*pair)
    assert (settings.rate, settings.strength, settings.strength_source) == (0.01, 7, "tuned")
    settings = resolve(*pair, rate=0.5, strength=0)
    assert (settings.rate, settings.strength, settings.strength_source) == (0.5, 0, "given")


@pytest.mark.parametrize(
    ("choices", "strength"),
    [
        ({}, 1),
        ({"hidden": "200"}, 1),
        ({"hidden": "100,100"}, 2),
        ({"calibrate": True}, 3),
        ({"hidden": 800, "train_classes": "all"}, 4),
        ({"hidden": 800}, None),
        ({"train_classes": "all"}, None),
    ],
)
def test_a_tuned_entry_applies_only_to_what_it_was_tuned_for(tuned, choices, strength):
    entries = [
        {"hidden": [200], "strength": 1},
        {"strength": 2},
        {"when": {"calibrate": True}, "strength": 3},
        {"when": {"hidden": [800], "train_classes": "all"}, "strength": 4},
    ]
    tuned["disjoint-mnist"] = {"kronecker": entries}
    settings = resolve("disjoint-mnist", "kronecker", **choices)
    assert (settings.strength if settings.strength_source == "tuned" else None) == strength


def test_every_shipped_entry_can_be_reached():
    for name, methods in shipped_entries().items():
        for method, entries in methods.items():
            for entry in entries:
                network = {key: entry[key] for key in ("hidden",) if key in entry}
                settings = resolve(name, method, **network, **entry.get("when", {}))
                assert settings.strength_source == "tuned"
                assert settings.strength == entry["strength"]


def test_epochs_and_steps_displace_each_other():
    assert resolve("split-mnist", "none", epochs=1).steps is None
    assert resolve("permuted-digits", "none", steps=5).epochs is None


def test_text_gives_the_same_settings_as_values():
    typed = {"steps": "1e3", "seed": "1_000", "damping": "1e-3, 1, 2", "normalize": "False"}
    values = {"steps": 1000, "seed": 1000, "damping": [0.001, 1, 2], "normalize": False}
    assert resolve("split-mnist", "l2", **typed) == resolve("split-mnist", "l2", **values)
    assert resolve("split-mnist", "ewc-exact-500", max_examples="none").max_examples is None


def test_a_method_without_a_penalty_has_one_run_for_all_strengths():
    assert resolve("split-mnist", "none", strength=5) == resolve("split-mnist", "none")


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"shedule": "linear"}, "Did you mean 'schedule'"),
        ({"schedule": "step"}, "'constant', 'linear' or 'cosine'; found 'step'"),
        ({"strength": -1}, "strength must be greater than or equal to 0"),
        ({"strength": "nan"}, "strength must be"),
        ({"tasks": 2.5}, "tasks must be a valid integer"),
        ({"tasks": True}, "tasks must be a number"),
        ({"hidden": "100,,3"}, "hidden must be"),
        ({"validation": 1}, "less than 1"),
        ({"calibrate": "maybe"}, "valid boolean"),
        ({"epochs": 1, "steps": 1}, "one of the two"),
        ({"damping": "1,2"}, "2 numbers, but the network has 3 layers"),
        ({"momentum": 0}, "set momentum above 0"),
        ({"method": "none"}, "argument of its own"),
        ({"data": "mine.npz"}, "worked out from your own data"),
    ],
)
def test_bad_settings_are_refused(choices, message):
    with pytest.raises(ValueError, match=message):
        resolve("split-mnist", "hf-momentum", **choices)


def test_the_docs_name_every_benchmark_method_and_setting():
    docs = Path(__file__).parents[3] / "docs"
    page = "".join(
        (docs / f"{name}.md").read_text("utf-8") for name in ("lab", "own-models", "formats")
    )
    assert [name for name in [*BENCHMARKS, *METHODS, *MEANINGS] if f"`{name}`" not in page] == []
