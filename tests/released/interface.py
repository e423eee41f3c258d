"""The released interface: what `docs/api.md`, `lab.md` and `sweeps.md` named at the release."""

import inspect
import re
import sys
from contextlib import redirect_stdout, suppress
from importlib.metadata import entry_points
from io import StringIO
from pkgutil import resolve_name
from unittest.mock import patch

import limpet
from limpet.lab import resolve

_MEMBERS = {
    "limpet:": "importance DiagonalFisher KroneckerFisher HessianFree MemoryAware Identity "
    "Categorical Bernoulli Gaussian Penalty Adapter Adapter.factors Estimator",
    "limpet:Penalty.": "strength model estimator tasks state_bytes __call__ backward precondition "
    "consolidate add importance release describe state_dict load_state_dict save load",
    "limpet:Estimator.": "estimate describe reads_momentum meaning",
    "limpet.integrations.transformers:": "PenaltyTrainer PenaltyTrainer.consolidate",
    "limpet.integrations.peft:": "lora_adapters",
    "limpet.integrations.lightning:": "PenaltyCallback PenaltyCallback.consolidate",
    "limpet.lab:": "OwnData Settings read_experiment read_results report resolve run sweep",
}
NAMES = [home + name for home, names in _MEMBERS.items() for name in names.split()]
COMMANDS = ("demo", "run", "sweep", "report", "list")


def parameters(name):
    """As `[name, kind, default]`, the default being null if there is none."""
    if isinstance(found := resolve_name(name), property):
        return []
    return [
        [each.name, each.kind.name, None if each.default is each.empty else _shown(each.default)]
        for each in inspect.signature(found).parameters.values()
    ]


def _shown(default):
    return type(default).__name__ if isinstance(default, limpet.Estimator) else repr(default)


def command(*arguments):
    """What the installed `limpet` command prints."""
    (script,) = entry_points(group="console_scripts", name="limpet")
    with (
        patch.object(sys, "argv", ["limpet", *arguments]),
        redirect_stdout(StringIO()) as printed,
        suppress(SystemExit),
    ):
        script.load()()
    return re.sub(r"\x1b\[[\d;]*m", "", printed.getvalue())


def flags(name):
    return sorted(set(re.findall(r"^\W{0,4}(--[a-z-]+)", command(name, "--help"), re.MULTILINE)))


def picklable():
    return {
        "estimators": [
            limpet.DiagonalFisher("batched", max_examples=6, batch_size=3, reduction="sum"),
            limpet.KroneckerFisher("empirical", max_examples=6, merge=True),
            limpet.HessianFree("eigenvector", normalize=False, tolerance=0.1, max_iterations=99),
            limpet.MemoryAware(max_examples=6),
            limpet.Identity(),
        ],
        "likelihoods": [
            limpet.Categorical(dim=1, ignore_index=2),
            limpet.Bernoulli(),
            limpet.Gaussian(),
        ],
        "settings": resolve("permuted-digits", "kronecker", strength=3, tasks=2, steps=2, hidden=8),
    }
