"""A `Penalty` in Lightning's `Trainer`."""

import warnings
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from limpet import Penalty
from limpet.integrations import training
from limpet.integrations.extras import from_extra

with from_extra("lightning"):
    from lightning.pytorch import Callback, LightningModule, Trainer, strategies
    from lightning.pytorch.trainer.states import TrainerFn

CHECKPOINT_KEY = "limpet_penalty"
_SHARDING = (
    strategies.FSDPStrategy,
    strategies.DeepSpeedStrategy,
    strategies.ModelParallelStrategy,
)


class PenaltyCallback(Callback):
    """Makes a Lightning `Trainer` minimise `loss + penalty()`.

    The penalty's gradient enters once an optimizer step, under loss scaling and before clipping.
    Its value is logged as `penalty`, and checkpoints hold its state.

    Args:
        penalty: A `Penalty` on the `LightningModule`, or on a network inside it.

    Example:
        >>> callback = PenaltyCallback(penalty)
        >>> for loader in tasks:
        ...     trainer = Trainer(max_epochs=1, callbacks=[callback])
        ...     trainer.fit(module, loader)
        ...     callback.consolidate(trainer, loader)
    """

    def __init__(self, penalty: Penalty) -> None:
        self.penalty = training.require_penalty(penalty)

    def consolidate(self, trainer: Trainer, batches: Iterable[Any], **options: Any) -> None:
        """Measure a finished task on the trainer's device, and with its optimizer's momentum.

        Under several processes, each calls this with its own shard, or each with all the data.
        `options` are the keywords of `Penalty.consolidate`.
        """
        _require_whole_parameters(trainer)
        model = self.penalty.model
        home = next(model.parameters()).device  # the CPU, once `fit` has returned
        defaults = {
            "optimizer": next(iter(trainer.optimizers), None),
            "group": training.whole_group(trainer.world_size),
        }
        if trainer.lightning_module is not None:
            batches = _Transferred(trainer, batches)
        else:
            warnings.warn(
                "This trainer has not run yet, so the batches skip hooks such as "
                "`on_after_batch_transfer`. If your module has any, call `trainer.validate` first; "
                "if not, `penalty.consolidate` does the same without this warning.",
                stacklevel=2,
            )
        try:
            model.to(trainer.strategy.root_device)
            self.penalty.consolidate(batches, **defaults | options)
        finally:
            model.to(home)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == TrainerFn.FITTING:
            _require_whole_parameters(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        training.require_trained_model(self.penalty, pl_module)
        uses_lbfgs = any(isinstance(o, torch.optim.LBFGS) for o in trainer.optimizers)
        if uses_lbfgs or not pl_module.automatic_optimization:
            raise ValueError(
                "With manual optimisation or L-BFGS, a callback cannot know where the penalty "
                "belongs. Add `penalty()` to the loss in `training_step` instead."
            )

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        if all(p.grad is None for group in optimizer.param_groups for p in group["params"]):
            return  # `training_step` skipped its batch
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        # Lightning has unscaled the gradients by now, unless a fused optimizer does that itself.
        scaled = scaler is not None and getattr(optimizer, "_step_supports_amp_scaling", False)
        self.penalty.backward(scaler.get_scale() if scaler is not None and scaled else 1.0)
        every = trainer.log_every_n_steps  # type: ignore[attr-defined]
        if every and (trainer.global_step + 1) % every == 0:
            pl_module.log("penalty", training.current_value(self.penalty), batch_size=1)

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoint[CHECKPOINT_KEY] = self.penalty.state_dict()

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.state.fn == TrainerFn.FITTING:  # testing an old checkpoint rewinds nothing
            state = checkpoint.get(CHECKPOINT_KEY)
            load = None if state is None else partial(self.penalty.load_state_dict, state)
            training.resume(self.penalty, load, f"The checkpoint {trainer.ckpt_path}")


def _require_whole_parameters(trainer: Trainer) -> None:
    if isinstance(trainer.strategy, _SHARDING):
        raise ValueError(
            f"{type(trainer.strategy).__name__} shards the gradients or the parameters, and limpet "
            'needs them whole. Use strategy="ddp".'
        )


class _Transferred:
    """Batches as `training_step` gets them: through the module's and the data module's hooks."""

    def __init__(self, trainer: Trainer, batches: Iterable[Any]) -> None:
        self._trainer = trainer
        self._batches = batches
        self.generator = getattr(batches, "generator", None)

    def __iter__(self) -> Any:
        module, strategy = self._trainer.lightning_module, self._trainer.strategy
        for batch in self._batches:
            batch = module._on_before_batch_transfer(strategy.precision_plugin.convert_input(batch))
            yield strategy.batch_to_device(batch, strategy.root_device)
