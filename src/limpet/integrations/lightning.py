"""A `Penalty`, or a limit on forgetting, in Lightning's `Trainer`."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from limpet import Budget, Penalty, freeze_statistics
from limpet.errors import BadValueError, UnsupportedError
from limpet.integrations import old_data, training
from limpet.integrations.extras import from_extra
from limpet.integrations.guard import default_penalty

with from_extra("lightning"):
    from lightning.pytorch import Callback, LightningModule, Trainer, strategies
    from lightning.pytorch.callbacks import LearningRateFinder
    from lightning.pytorch.trainer.states import TrainerFn

CHECKPOINT_KEY = "limpet_penalty"
BUDGET_KEY = "limpet_budget"


class PenaltyCallback(Callback):
    """Makes a Lightning `Trainer` minimise `loss + penalty()`, or keep a limit on forgetting.

    The penalty's gradient enters once an optimizer step, under loss scaling and before clipping.
    Its value is logged as `penalty`, and checkpoints hold its state.

    Args:
        penalty: A `Penalty` on the `LightningModule`, or on a network inside it.
        max_drift: The model ends within this many nats a prediction of the one that it began as,
            on the data given to `consolidate` or on its own text. A `Budget` steers `penalty`. With
            no `penalty`, the callback makes one and distils too. It logs `drift` and `strength`.
        tokenizer: That of a causal language model inside the module, to write its own text with.

    Example:
        >>> callback = PenaltyCallback(penalty)
        >>> for loader in tasks:
        ...     trainer = Trainer(max_epochs=1, callbacks=[callback])
        ...     trainer.fit(module, loader)
        ...     callback.consolidate(trainer, loader)
    """

    penalty: Penalty

    def __init__(
        self,
        penalty: Penalty | None = None,
        *,
        max_drift: float | None = None,
        tokenizer: Any = None,
    ) -> None:
        self._guard = training.guard_for(penalty, max_drift)
        self.penalty = penalty  # type: ignore[assignment]  # None until it meets the module
        self._tokenizer = tokenizer
        self._waiting: list[tuple[Iterable[Any], dict[str, Any]]] = []
        self._steps_seen = 0
        self._undo = ExitStack()

    @property
    def budget(self) -> Budget | None:
        """What keeps `max_drift`, once training has begun."""
        return None if self._guard is None else self._guard.budget

    def drift(self) -> float:
        """Measure the drift now, in nats a prediction, on all the inputs that were set aside."""
        if self._guard is None:
            raise BadValueError("The callback measures drift only with `max_drift=`. See `Drift`.")
        return self._guard.drift()

    def consolidate(self, trainer: Trainer, batches: Iterable[Any], **options: Any) -> None:
        """Measure a finished task on the trainer's device, and with its optimizer's momentum.

        Under several processes, each calls this with its own shard, or each with all the data.
        `options` are the keywords of `Penalty.consolidate`.

        Under `max_drift`, batches of up to 4,096 examples are drawn from the first process's, and
        some are set aside to measure the drift. Before the first run, that waits for `fit`.
        """
        _require_known_strategy(trainer)
        if self._guard is not None and (trainer.lightning_module is None or self.penalty is None):
            self._waiting.append((batches, options))
            return
        defaults = {"optimizer": next(iter(trainer.optimizers), None), "group": _group(trainer)}
        options = defaults | options
        if trainer.lightning_module is None:
            warnings.warn(
                "This trainer has not run yet, so the batches skip hooks such as "
                "`on_after_batch_transfer`. If your module has any, call `trainer.validate` first; "
                "if not, `penalty.consolidate` does the same without this warning.",
                stacklevel=2,
            )
        with _on_device(trainer, self.penalty.model):
            if self._guard is not None:
                draw = partial(old_data.drawn, batches, 0, old_data.examples_in)
                split = old_data.shared(draw, options["group"])
                examples = old_data.examples_in(split.measured[0])
                self._guard.set_batch(examples * trainer.accumulate_grad_batches, examples)
                split = old_data.Split(*(list(_Transferred(trainer, each)) for each in split))
                self._guard.protect(self.penalty, split, options)
            elif trainer.lightning_module is None:
                self.penalty.consolidate(batches, **options)
            else:
                self.penalty.consolidate(_Transferred(trainer, batches), **options)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == TrainerFn.FITTING:
            _require_known_strategy(trainer)
            if any(isinstance(each, LearningRateFinder) for each in trainer.callbacks):  # type: ignore[attr-defined]
                self._stay_during_rate_search(trainer, pl_module)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._undo.close()

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: Any) -> None:
        self._undo.close()

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._meet(pl_module)
        training.require_trained_model(self.penalty, pl_module)
        uses_lbfgs = any(isinstance(o, torch.optim.LBFGS) for o in trainer.optimizers)
        if uses_lbfgs or not pl_module.automatic_optimization:
            raise UnsupportedError(
                "With manual optimisation or L-BFGS, a callback cannot know where the penalty "
                "belongs. Add `penalty()` to the loss in `training_step` instead."
            )
        if self._guard is None:
            return
        while self._waiting:
            batches, options = self._waiting.pop(0)
            self.consolidate(trainer, batches, **options)
        if self._guard.budget is None:
            self._protect_own_text(trainer, pl_module)
        self._steps_seen = trainer.global_step
        self._undo.enter_context(freeze_statistics(self.penalty.model))

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        if all(p.grad is None for group in optimizer.param_groups for p in group["params"]):
            return  # `training_step` skipped its batch
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        # Lightning has unscaled the gradients by now, unless a fused optimizer does that itself.
        scaled = scaler is not None and getattr(optimizer, "_step_supports_amp_scaling", False)
        scale = scaler.get_scale() if scaler is not None and scaled else 1.0
        if self._guard is not None:
            with torch.enable_grad():
                self._guard.distil(scale)
        self.penalty.backward(scale)
        if _logs_after(trainer, trainer.global_step + 1):
            pl_module.log("penalty", training.current_value(self.penalty), batch_size=1)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if self._guard is None or trainer.global_step == self._steps_seen:
            return
        self._steps_seen = trainer.global_step
        self._guard.step()
        last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
        ends = trainer.global_step == trainer.max_steps or (last_epoch and trainer.is_last_batch)
        if ends:  # ahead of the last validation and checkpoint
            self._guard.finish()
        if ends or _logs_after(trainer, trainer.global_step):
            pl_module.log_dict(self._guard.logs(), batch_size=1)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._guard is not None:
            self._guard.finish()

    def on_save_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        self._meet(pl_module)
        checkpoint[CHECKPOINT_KEY] = self.penalty.state_dict()
        if self.budget is not None:
            checkpoint[BUDGET_KEY] = self.budget.state_dict()

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.state.fn != TrainerFn.FITTING:  # testing an old checkpoint rewinds nothing
            return
        self._meet(pl_module)
        state = checkpoint.get(CHECKPOINT_KEY)
        load = None if state is None else partial(self.penalty.load_state_dict, state)
        training.resume(self.penalty, load, f"The checkpoint {trainer.ckpt_path}")
        if self._guard is not None and BUDGET_KEY in checkpoint:
            options = self._waiting[-1][1] if self._waiting else None
            self._guard.restore(self.penalty, checkpoint[BUDGET_KEY], _group(trainer), options)
            self._waiting = []  # the checkpoint holds what was measured on them

    def _meet(self, module: LightningModule) -> None:
        if self.penalty is None:
            self.penalty = default_penalty(module if self._tokenizer is None else _writer(module))

    def _protect_own_text(self, trainer: Trainer, module: LightningModule) -> None:
        assert self._guard is not None
        if self._tokenizer is None:
            raise UnsupportedError(
                "`max_drift` needs inputs on which the model should stay as it is. Call "
                "`callback.consolidate(trainer, old)` before `fit`, or give a language model's "
                "`tokenizer=`, so that it can write its own."
            )
        self._guard.protect_own_text(
            self.penalty,
            _writer(module),
            self._tokenizer,
            steps=int(min(trainer.estimated_stepping_batches, 2**31)),
            seed=trainer.strategy.broadcast(torch.initial_seed() % 2**32),
            group=_group(trainer),
        )

    def _stay_during_rate_search(self, trainer: Trainer, module: LightningModule) -> None:
        """`lr_find` sets the callbacks aside, but still calls the module's own hook."""
        name, own = "on_before_optimizer_step", module.on_before_optimizer_step

        def hook(optimizer: Optimizer) -> None:
            if self.penalty is not None and self not in trainer.callbacks:  # type: ignore[attr-defined]
                self.on_before_optimizer_step(trainer, module, optimizer)
            own(optimizer)

        had_its_own = name in vars(module)
        setattr(module, name, hook)
        self._undo.callback(
            partial(setattr, module, name, own) if had_its_own else partial(delattr, module, name)
        )


def _group(trainer: Trainer) -> Any:
    return training.whole_group(trainer.world_size)


def _logs_after(trainer: Trainer, steps: int) -> bool:
    every = trainer.log_every_n_steps  # type: ignore[attr-defined]
    return bool(every) and steps % every == 0


def _writer(module: LightningModule) -> nn.Module:
    """The outermost language model inside it, with its adapters."""
    inside = (each for each in module.modules() if each is not module)
    return next((each for each in inside if hasattr(each, "generation_config")), module)


@contextmanager
def _on_device(trainer: Trainer, model: nn.Module) -> Iterator[None]:
    home = next(model.parameters()).device  # the CPU, once `fit` has returned
    try:
        model.to(trainer.strategy.root_device)
        yield
    finally:
        model.to(home)


def _require_known_strategy(trainer: Trainer) -> None:
    if isinstance(trainer.strategy, strategies.FSDPStrategy | strategies.DeepSpeedStrategy):
        raise UnsupportedError(
            f"The callback does not support {type(trainer.strategy).__name__}. Use "
            'strategy="ddp", or ModelParallelStrategy with `fully_shard`. Under DeepSpeed '
            "ZeRO-1 or ZeRO-2, you can add `penalty()` to the loss in `training_step` instead."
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
