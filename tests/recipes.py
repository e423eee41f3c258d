"""Running one recipe of docs/unusual-models.md, and plain autograd to compare it with."""

import re
from pathlib import Path

from tests import reference

PAGE = Path(__file__).parent.parent / "docs/unusual-models.md"


def run(heading):
    """Its names, with the model in evaluation mode."""
    section = PAGE.read_text(encoding="utf-8").split(f"\n## {heading}\n")[1]
    names = {}
    exec(compile(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1], PAGE, "exec"), names)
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
