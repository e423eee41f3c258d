"""The task being learned, as a method sees it."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from limpet.lab.benchmarks.batches import mixed, shuffled
from limpet.lab.benchmarks.examples import Batch, Examples
from limpet.lab.benchmarks.heads import mean_loss, restrict, training_heads
from limpet.lab.benchmarks.tasks import Task
from limpet.lab.settings import Settings


class Experience:
    """One task's training data and loss, named as in Avalanche. It holds no test data."""

    def __init__(
        self,
        so_far: Sequence[Task],
        settings: Settings,
        batch_draws: torch.Generator,
        check_cancelled: Callable[[], None],
        *,
        task_known: bool,
        replays: bool,
    ) -> None:
        *earlier, task = so_far
        self.index = len(earlier)
        self.is_last = len(so_far) == settings.tasks
        self.train = task.train
        self.outputs = task.outputs
        steps_an_epoch = math.ceil(len(task.train) / settings.batch_size)
        self.steps = settings.steps or (settings.epochs or 0) * steps_an_epoch
        self.earlier = [each.train for each in earlier]
        self.earlier_heads = training_heads(earlier, "current", task_known) if earlier else []
        self._heads_so_far = training_heads(so_far, settings.train_classes, task_known)
        own_heads = training_heads([task], settings.train_classes, task_known)
        self.heads = self._heads_so_far if replays else own_heads
        self._own_head = own_heads[0]
        self._settings, self._batch_draws, self._check_cancelled = (
            settings,
            batch_draws,
            check_cancelled,
        )

    def loss(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """The mean cross-entropy of examples from this task or from any earlier one."""
        return mean_loss(outputs, labels, self._heads_so_far, self._settings.label_smoothing)

    def forward(self, model: nn.Module, batch: Any) -> Batch:
        """The outputs in this task's softmax and the labels counted in it, for `consolidate`."""
        self._check_cancelled()
        inputs, labels = batch
        return restrict(model(inputs), labels, self._own_head)

    def shuffled(self, *, never_alone: bool = False) -> Iterator[Batch]:
        """Endless training batches of this task."""
        size = self._settings.batch_size
        yield from shuffled(self._unpermuted, size, self._batch_draws, never_alone=never_alone)

    def mixed(self) -> Iterator[Batch]:
        """Endless training batches, drawn evenly from all tasks so far."""
        return mixed([*self.earlier, self.train], self._settings.batch_size, self._batch_draws)

    def in_order(self, size: int, most: int | None = None) -> Iterable[Batch]:
        """This task's training examples once, or the first `most` of them, `size` at a time."""
        return self._unpermuted.batches(size, most)

    @cached_property
    def _unpermuted(self) -> Examples:
        return self.train.for_many_passes()
