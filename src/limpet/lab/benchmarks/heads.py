"""Which outputs share a softmax, and the loss over them."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from limpet.lab.benchmarks.tasks import Task

ALL_OUTPUTS = slice(0, None)
_IGNORED = -100


def training_heads(tasks: Sequence[Task], train_classes: str, task_known: bool) -> list[slice]:
    """The softmaxes for training on these tasks at once."""
    if train_classes == "all":
        return [ALL_OUTPUTS]
    if task_known:
        return [task.outputs for task in tasks]
    return [slice(tasks[0].outputs.start, tasks[-1].outputs.stop)]


def restrict(outputs: Tensor, labels: Tensor, head: slice) -> tuple[Tensor, Tensor]:
    """One head's outputs, and the labels counted from its first."""
    if head is ALL_OUTPUTS:
        return outputs, labels
    return outputs[:, head], labels - head.start


def mean_loss(outputs: Tensor, labels: Tensor, heads: Sequence[slice], smoothing: float) -> Tensor:
    """Cross-entropy, with each example judged by the head that holds its label."""
    if len(heads) == 1:
        return cross_entropy(*restrict(outputs, labels, heads[0]), label_smoothing=smoothing)
    losses = []
    for head in heads:
        logits, targets = restrict(outputs, labels, head)
        targets = targets.where((targets >= 0) & (targets < logits.shape[1]), _IGNORED)
        losses.append(cross_entropy(logits, targets, reduction="sum", label_smoothing=smoothing))
    return torch.stack(losses).sum() / len(labels)
