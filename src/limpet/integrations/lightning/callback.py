"""A limit on forgetting, or a `Penalty`, in Lightning's `Trainer`."""

import warnings
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import nn
from torch.optim import Optimizer

from limpet import DriftLimit, Penalty, Report, freeze_statistics
from limpet.errors import BadTypeError, UnsupportedError
from limpet.integrations import training
from limpet.integrations.extras import from_extra
from limpet.integrations.protection import Checkpoint, Protection, Run
from limpet.limit.anchor import Anchor
from limpet.weights.statistics import layers_with_statistics

with from_extra("lightning"):
    from lightning.pytorch import Callback, LightningModule, Trainer
    from lightning.pytorch.callbacks import (
        LearningRateFinder,
        StochasticWeightAveraging,
        WeightAveraging,
    )
    from lightning.pytorch.trainer.states import TrainerFn

    from limpet.integrations.lightning import checkpoints, runs


class PenaltyCallback(Callback):
    """Makes a Lightning `Trainer` keep a limit on forgetting, or minimise `loss + penalty()`.

    limpet's gradient enters once an optimizer step, under loss scaling and before clipping.

    Args:
        penalty: A `Penalty` on the `LightningModule`, or on a network inside it. Under a limit,
            its strength is set by feedback. Its value is logged as `penalty`.
        max_drift: The model ends within this many nats a prediction of its reference, on each kind
            of input. It is 0.05 if only `keep` or `reference` is given.
        keep: Batches by the name of their kind, each perhaps in a `Keep`. With a `tokenizer`,
            strings, chats and rows will do, and add to the kinds that the model writes.
        reference: `"base"` compares the model's own kinds with its adapters switched off.
        tokenizer: That of a language model inside the module.

    Example:
        >>> callback = PenaltyCallback(max_drift=0.05, keep={"old": old_loader})
        >>> Trainer(max_epochs=1, callbacks=[callback]).fit(module, new_loader)
        >>> print(callback.report())
    """

    def __init__(
        self,
        penalty: Penalty | None = None,
        *,
        max_drift: float | None = None,
        keep: Any = None,
        reference: str = "start",
        tokenizer: Any = None,
    ) -> None:
        self._protection = Protection(penalty, max_drift, keep, reference)
        if penalty is None and self._protection.max_drift is None:
            raise BadTypeError("Pass `max_drift=`, a limpet.Penalty as `penalty=`, or both.")
        self._tokenizer = tokenizer
        self._waiting: list[tuple[Any, dict[str, Any]]] = []
        self._resumed: Checkpoint | None = None
        self._first_weights: Anchor | None = None
        self._statistics: dict[nn.Module, dict[str, Any]] = {}
        self._saved: dict[str, tuple[int, float | None]] = {}
        self._steps_seen, self._training = 0, False
        self._skipped_transfer = False
        self._undo = ExitStack()

    @property
    def penalty(self) -> Penalty | None:
        """The one that the callback was given."""
        return self._protection.penalty

    @property
    def limit(self) -> DriftLimit | None:
        """What keeps `max_drift`, once training has begun."""
        return self._protection.limit

    def report(self) -> Report:
        """Measure the drift of each kind now, on all the inputs that were set aside."""
        return self._protection.report()

    def drift(self) -> float:
        """The largest drift of any kind now, in nats a prediction."""
        return self.report().drift

    def consolidate(self, trainer: Trainer, batches: Any, **options: Any) -> None:
        """Protect a finished task, on the trainer's device and with its optimizer's momentum.

        Under a limit it adds a kind, from the first process's batches; before the trainer has
        run, that waits for `fit`. Without one, each process passes its own shard, or each all the
        data. `options` are the keywords of `Penalty.consolidate`.
        """
        runs.require_known_strategy(trainer)
        has_run, limited = trainer.lightning_module is not None, self._protection.max_drift
        if limited and not has_run:
            self._waiting.append((batches, options))
            return
        if not has_run:
            self._skipped_transfer = True
            warnings.warn(
                "This trainer has not run yet, so the batches skip hooks such as "
                "`on_after_batch_transfer`. If your module has any, call `trainer.validate` first; "
                "if not, `penalty.consolidate` does the same without this warning.",
                stacklevel=2,
            )
        elif not limited:
            batches = runs.transferred(trainer, batches)
        options = {"optimizer": next(iter(trainer.optimizers), None)} | options
        run = self._run(trainer, options.pop("group", runs.group_of(trainer)))
        with runs.on_device(trainer, run.model):
            self._protection.consolidate(run, batches, options)

    def setup(self, trainer: Any, pl_module: LightningModule, stage: str) -> None:
        if stage != TrainerFn.FITTING:
            return
        runs.require_known_strategy(trainer)
        if self._skipped_transfer:
            runs.require_no_transfer_hook(trainer)
        if any(isinstance(each, LearningRateFinder) for each in trainer.callbacks):
            self._stay_during_lr_find(trainer, pl_module)
        # After those that average the weights, so that this one sees what they leave.
        others = [each for each in trainer.callbacks if each is not self]
        averagers = (WeightAveraging, StochasticWeightAveraging)
        after = [place + 1 for place, each in enumerate(others) if isinstance(each, averagers)]
        others.insert(max([trainer.callbacks.index(self), *after]), self)
        trainer.callbacks = others
        # A checkpoint's weights come before the first hook that knows of it.
        model = self._model(pl_module)
        if self._protection.max_drift and not any(p.is_meta for p in model.parameters()):
            self._first_weights = Anchor(model) if self.limit is None else None

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.penalty is not None:
            training.require_trained_model(self.penalty, pl_module)
        uses_lbfgs = any(isinstance(o, torch.optim.LBFGS) for o in trainer.optimizers)
        if uses_lbfgs or not pl_module.automatic_optimization:
            raise UnsupportedError(
                "With manual optimisation or L-BFGS, a callback cannot know where its gradient "
                "belongs. Add `penalty()`, or a DriftLimit's `loss()`, in `training_step` instead."
            )
        if self._protection.max_drift is None:
            return
        self._start(trainer)
        self._steps_seen, self._training, self._saved = trainer.global_step, True, {}
        model = self._model(pl_module)
        self._undo.enter_context(freeze_statistics(model))
        self._statistics = {
            layer: {name: buffer.clone() for name, buffer in layer.named_buffers()}
            for layer in layers_with_statistics(model).values()
        }
        save = partial(self._save_checkpoint, trainer, trainer.save_checkpoint)
        self._undo.enter_context(mock.patch.object(trainer, "save_checkpoint", save))

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for layer, buffers in self._statistics.items():  # which SWA resets in its last epoch
            layer.load_state_dict(buffers, strict=False)

    def on_before_optimizer_step(
        self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer
    ) -> None:
        if all(p.grad is None for group in optimizer.param_groups for p in group["params"]):
            return  # `training_step` skipped its batch
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        # Lightning has unscaled the gradients by now, unless a fused optimizer does that itself.
        scaled = scaler is not None and getattr(optimizer, "_step_supports_amp_scaling", False)
        self._protection.backward(scaler.get_scale() if scaler is not None and scaled else 1.0)
        if self.penalty is not None and _logs_after(trainer, trainer.global_step + 1):
            pl_module.log("penalty", training.current_value(self.penalty), batch_size=1)

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if not self._training or trainer.global_step == self._steps_seen:
            return
        self._steps_seen = trainer.global_step
        self._protection.step()
        if ends := _is_last_step(trainer):  # ahead of the last validation and checkpoint
            self._protection.finish()
        if ends or _logs_after(trainer, trainer.global_step):
            pl_module.log_dict(self._protection.logs(), batch_size=1)

    def on_validation_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._training and _may_be_final(trainer):
            self._protection.finish()

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._training = False
        self._protection.finish()

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        """The last hook of all, after the module's own."""
        self._close()
        if stage != TrainerFn.FITTING or self._protection.max_drift is None:
            return
        with runs.on_device(trainer, self._model(pl_module)):
            if self._resumed is not None:  # a run that had no step left
                self._start(trainer)
            if report := self._protection.end(runs.group_of(trainer)):
                checkpoints.save_last(trainer, self._saved, report.drift)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: Any) -> None:
        self._close()
        self._resumed = None
        save = partial(checkpoints.save_interrupted, trainer)
        self._protection.save_after(exception, save, runs.group_of(trainer))

    def on_save_checkpoint(
        self, trainer: Any, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        checkpoints.write(self._protection, checkpoint)
        averages = any(isinstance(each, WeightAveraging) for each in trainer.callbacks)
        if averages and self.limit is not None and not self._training:
            # The module has the average by now, and only there was it brought within the limit.
            checkpoint["state_dict"] = trainer.strategy.lightning_module_state_dict()

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if trainer.state.fn != TrainerFn.FITTING:  # testing an old checkpoint rewinds nothing
            return
        if self._protection.max_drift is None:
            self._protection.load_penalty(checkpoints.read(trainer, checkpoint))
        else:
            self._resumed = checkpoints.read(trainer, checkpoint)

    def _model(self, module: LightningModule) -> nn.Module:
        if self.penalty is not None:
            return self.penalty.model
        return module if self._tokenizer is None else runs.language_model(module)

    def _run(self, trainer: Trainer, group: Any) -> Run:
        return runs.run_of(trainer, self._model(trainer.lightning_module), self._tokenizer, group)

    def _start(self, trainer: Trainer) -> None:
        resumed, first = self._resumed, self._first_weights
        self._resumed = self._first_weights = None
        run = self._run(trainer, runs.group_of(trainer))
        with first.restored() if resumed and first else nullcontext():
            while self._waiting:
                self.consolidate(trainer, self._waiting[0][0], **self._waiting[0][1])
                del self._waiting[0]
            if resumed is None and not self._protection.has_inputs(run):
                raise UnsupportedError(
                    "`max_drift` needs inputs on which the model should stay as it is. Give "
                    "`keep=`, call `callback.consolidate(trainer, old)` before `fit`, or give a "
                    "language model's `tokenizer=`, so that it can write its own."
                )
            self._protection.start(run, resumed)

    def _save_checkpoint(
        self, trainer: Trainer, save: Any, filepath: Any, *args: Any, **kwargs: Any
    ) -> None:
        """No hook of a callback runs before every checkpoint, or for one of weights alone."""
        report = self._protection.finish() if _may_be_final(trainer) else None
        save(filepath, *args, **kwargs)
        self._saved[str(filepath)] = trainer.global_step, None if report is None else report.drift

    def _close(self) -> None:
        self._undo.close()
        self._training, self._statistics = False, {}

    def _stay_during_lr_find(self, trainer: Any, module: LightningModule) -> None:
        """`lr_find` sets the callbacks aside, but still calls the module's own hook."""
        own = module.on_before_optimizer_step

        def hook(optimizer: Optimizer) -> None:
            if self not in trainer.callbacks:
                self.on_before_optimizer_step(trainer, module, optimizer)
            own(optimizer)

        self._undo.enter_context(mock.patch.object(module, "on_before_optimizer_step", hook))


def _is_last_step(trainer: Trainer) -> bool:
    last_epoch = trainer.current_epoch + 1 == trainer.max_epochs
    return trainer.global_step == trainer.max_steps or (last_epoch and trainer.is_last_batch)


def _may_be_final(trainer: Trainer) -> bool:
    """Whether the present weights may be the run's result: its last, or its best."""
    return _is_last_step(trainer) or trainer.should_stop or checkpoints.selects_best(trainer)


def _logs_after(trainer: Any, steps: int) -> bool:
    return bool(trainer.log_every_n_steps) and steps % trainer.log_every_n_steps == 0
