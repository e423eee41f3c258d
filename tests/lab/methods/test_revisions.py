"""A built-in method's stored runs count until its `revision` rises. So its results must hold."""

import pytest
import torch

from limpet.lab import resolve, run
from limpet.lab.methods import METHODS
from limpet.lab.networks import built_in
from limpet.lab.user_code.classes import revision_of

SHORT = {"tasks": 3, "steps": 4, "hidden": 8, "batch_size": 32, "max_examples": 40}
SHORT |= {"optimizer": "sgd", "rate": 0.1, "strength": 3, "score_unseen": False}
# test_closed_form.py holds the last two to their formulas.
UNTRAINED = ("none", "nearest-mean", "ridge")
# The revision, and how far the final weights lie from those of `none`.
PINNED = {
    "joint": (0, 0.38171),
    "l2": (0, 0.23401),
    "ewc-exact": (0, 0.0079569),
    "ewc-online": (0, 0.0079569),
    "ewc-exact-500": (0, 0.0079569),
    "ewc-sample": (0, 0.0091768),
    "ewc-empirical": (0, 0.0088573),
    "ewc-batched": (0, 0.00039423),
    "hf-momentum": (0, 0.011597),
    "hf-eigenvector": (0, 0.021763),
    "kronecker": (0, 0.040216),
    "kronecker-merged": (0, 0.04001),
    "kronecker-tuned": (0, 0.2607),
    "kronecker-rotated": (0, 0.2607),  # SGD is the same in any basis
    "kronecker-preconditioned": (0, 0.37853),
    "si": (0, 0.0016991),
    "mas": (0, 0.046363),
    "lwf": (0, 0.051147),
    "replay": (0, 1.0788),
    "der": (0, 0.63615),
}


@pytest.fixture(scope="module")
def weights_of():
    def train(method):
        networks, build = [], built_in.network_for
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(
                built_in, "network_for", lambda *a: networks.append(build(*a)) or networks[0]
            )
            run(resolve("permuted-digits", method, **SHORT))
        return torch.nn.utils.parameters_to_vector(networks[0].parameters()).detach()

    unprotected = train("none")
    return lambda method: train(method) - unprotected


@pytest.mark.parametrize("name", [name for name in METHODS if name not in UNTRAINED])
def test_a_method_keeps_its_results_or_raises_its_revision(weights_of, name):
    found = revision_of(METHODS[name]), pytest.approx(float(weights_of(name).norm()), rel=1e-3)
    assert found == PINNED.get(name), "If this is meant, raise its `revision` and pin it anew."


def test_a_raised_revision_retires_the_runs_of_the_method_and_its_heirs(monkeypatch):
    names = ("kronecker", "kronecker-tuned", "replay+kronecker", "ewc-exact")
    before = [resolve("split-mnist", name) for name in names]
    monkeypatch.setattr(METHODS["kronecker"], "revision", 99, raising=False)
    after = [resolve("split-mnist", name) for name in names]
    assert [old == new for old, new in zip(before, after, strict=True)] == [False] * 3 + [True]
