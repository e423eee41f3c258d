"""A `Penalty` in Avalanche's strategies."""

from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader

from limpet import Penalty
from limpet.integrations import training
from limpet.integrations.extras import from_extra

with from_extra("avalanche"):
    from avalanche.core import SupervisedPlugin
    from avalanche.evaluation.metric_results import MetricValue
    from avalanche.models import avalanche_forward


class PenaltyPlugin(SupervisedPlugin):  # type: ignore[misc]
    """Stands in for Avalanche's `EWCPlugin`, with any estimator.

    It adds the penalty's gradient after each backward pass, logs its value as `Penalty` after each
    epoch, and consolidates after each experience. `EWCPlugin(ewc_lambda)` equals the example.

    Args:
        penalty: A `Penalty` on the strategy's model.
        options: Keywords of `Penalty.consolidate`, such as `likelihood`.

    Example:
        >>> batched = limpet.DiagonalFisher("batched", batch_size=train_mb_size)
        >>> penalty = limpet.Penalty(model, batched, strength=2 * ewc_lambda, anchors="each")
        >>> strategy = Naive(model=model, optimizer=optimizer, plugins=[PenaltyPlugin(penalty)])

    Reference: Carta et al., "Avalanche: a PyTorch library for deep continual learning", 2023.
    """

    def __init__(self, penalty: Penalty, **options: Any) -> None:
        super().__init__()
        self.penalty = training.require_penalty(penalty)
        self._options = options

    def before_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        training.require_trained_model(self.penalty, strategy.model)

    def after_backward(self, strategy: Any, **kwargs: Any) -> None:
        self.penalty.backward()

    def after_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        value = training.current_value(self.penalty)
        metric = MetricValue(self, "Penalty", value, strategy.clock.train_iterations)
        strategy.evaluator.publish_metric_value(metric)

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        dataset = strategy.experience.dataset
        loader = DataLoader(
            dataset,
            strategy.train_mb_size,
            collate_fn=getattr(dataset, "collate_fn", None),
            num_workers=kwargs.get("num_workers", 0),
        )
        defaults = {"forward": _forward, "optimizer": strategy.optimizer}
        self.penalty.consolidate(loader, **defaults | self._options)


def _forward(model: nn.Module, batch: Any) -> tuple[Tensor, Tensor]:
    inputs, targets, task_labels = batch[0], batch[1], batch[-1]
    return avalanche_forward(model, inputs, task_labels), targets
