"""Running a script of examples/unusual-models, and plain autograd to compare it with."""

import runpy
from pathlib import Path

from tests import reference

SCRIPTS = Path(__file__).parent.parent / "examples/unusual-models"


def run(script):
    """Its names, with the model in evaluation mode."""
    names = runpy.run_path(SCRIPTS / f"{script}.py")
    names["model"].eval()
    return names


def squared_gradient(model, scalar, weight=1.0):
    return {name: weight * g**2 for name, g in reference.gradient(model, scalar).items()}


def softmax_fisher(model, logits):
    """The mean over the rows of `logits()`, one outcome at a time."""
    probabilities = logits().detach().softmax(-1)
    rows, classes = probabilities.shape
    terms = (
        squared_gradient(model, logits().log_softmax(-1)[row, c], probabilities[row, c])
        for row in range(rows)
        for c in range(classes)
    )
    return reference.mean(terms, rows)
