"""The base of classifiers that are fitted to fixed features in closed form."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from limpet.errors import BadValueError
from limpet.lab.methods.base import Method

if TYPE_CHECKING:
    from torch import Tensor

    from limpet.lab.benchmarks.examples import Batch
    from limpet.lab.methods.experience import Experience
    from limpet.lab.settings import Settings

_BATCH_SIZE = 2048


class ClosedForm(Method):
    """Takes the place of the network, or of the head on a backbone, once the first task ends.

    A backbone that is not frozen trains on the first task alone, as in RanPAC.
    """

    has_strength = False

    @classmethod
    def check(cls, settings: Settings) -> None:
        if "+" in settings.method:
            raise BadValueError(
                f"{settings.method} joins a classifier in closed form to a method for training. "
                "Run each by itself."
            )

    def start(self) -> None:
        self._backbone = getattr(self.model, "backbone", None)
        self._counts: Any = None

    def batches(self, experience: Experience, batches: Iterable[Batch]) -> Iterable[Batch]:
        adapts = self._backbone is not None and not self.settings.freeze_backbone
        return batches if adapts and experience.index == 0 else ()

    def end_task(self, experience: Experience) -> None:
        import torch

        self.model.eval()
        with torch.no_grad():
            if self._counts is None:
                outputs = self.model(experience.train.take(slice(2))[0])
                self._counts = outputs.new_zeros(outputs.shape[1])
            for inputs, labels in experience.in_order(_BATCH_SIZE):
                features = inputs if self._backbone is None else self._backbone(inputs)
                targets = torch.nn.functional.one_hot(labels, len(self._counts)).to(features)
                self._counts += targets.sum(0)
                self.add(features.flatten(1), targets)
            self.fit(self._counts)
        head = self.model if self._backbone is None else self.model.get_submodule("head")
        head.forward = self._forward

    def _forward(self, features: Tensor) -> Tensor:
        scores = self.scores(features.flatten(1))
        return scores.masked_fill(self._counts == 0, -1e30)  # a class that it has not seen

    def add(self, features: Tensor, targets: Tensor) -> None:
        """Add a batch, with one-hot targets, to the statistics."""
        raise NotImplementedError

    def fit(self, counts: Tensor) -> None:
        """Solve for the classifier, given the number of examples of each class so far."""
        raise NotImplementedError

    def scores(self, features: Tensor) -> Tensor:
        raise NotImplementedError
