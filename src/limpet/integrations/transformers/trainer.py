"""A limit on forgetting, or a `Penalty`, in Hugging Face's `Trainer`."""

import math
import warnings
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from limpet import DriftLimit, Penalty, Report, freeze_statistics
from limpet.errors import BadTypeError, LimpetWarning, UnsupportedError
from limpet.integrations import training
from limpet.integrations.extras import from_extra
from limpet.integrations.protection import DEFAULT_MAX_DRIFT, Protection, Run

with from_extra("transformers"):
    import accelerate  # noqa: F401 (Trainer would miss it only later)
    from transformers import Trainer, TrainerCallback
    from transformers.trainer_utils import get_last_checkpoint

    from limpet.integrations.transformers import (
        checkpoints,
        collation,
        engines,
        training_data,
        trl_rows,
    )

_NO_INPUTS = (
    "`max_drift` needs inputs on which the model should stay as it is. Give `keep=`, or call "
    "`trainer.consolidate(old)`. A causal language model writes its own, if its tokenizer is the "
    "trainer's `processing_class`."
)


class PenaltyTrainer(Trainer):
    """A `Trainer` that minimises the loss under a limit on forgetting, or `loss + penalty()`.

    limpet's gradient enters once an optimizer step, under loss scaling and before clipping, and
    is no part of `loss` or `eval_loss`. To extend another trainer, name this class first:
    `class MyTrainer(PenaltyTrainer, Seq2SeqTrainer)`. Other arguments go to that trainer.

    Args:
        max_drift: The model ends within this many nats a prediction of its reference, on each kind
            of input. It is 0.05 if only `keep` or `reference` is given.
        keep: Examples by the name of their kind, each perhaps in a `Keep`. They add to the kinds
            that a language model writes, or replace one of those; `None` drops it.
        reference: `"base"` compares the model's own kinds with its adapters switched off.
        penalty: A `Penalty` on the model that is trained. Under a limit, its strength is set by
            feedback. Its value is logged as `penalty`.

    Example:
        >>> trainer = PenaltyTrainer(
        ...     model, args, train_dataset=new, processing_class=tokenizer, max_drift=0.05
        ... )
        >>> trainer.train()
        >>> print(trainer.report())
    """

    model: nn.Module
    _has_default_limit = False

    def __init__(
        self,
        *args: Any,
        max_drift: float | None = None,
        keep: Any = None,
        reference: str = "start",
        penalty: Penalty | None = None,
        **kwargs: Any,
    ) -> None:
        protection = Protection(penalty, max_drift, keep, reference)
        self._by_default = penalty is None and protection.max_drift is None
        if self._by_default and not self._has_default_limit:
            raise BadTypeError("Pass `max_drift=`, a limpet.Penalty as `penalty=`, or both.")
        if self._by_default:
            protection.max_drift = DEFAULT_MAX_DRIFT
        self._protection = protection
        self._training = self._last_checkpoint_is_unmeasured = False
        super().__init__(*args, **kwargs)
        self._require_support()
        if protection.max_drift is not None:
            self.data_collator = collation.able_to_pad(self.data_collator)
            # First, so that callbacks which save or upload the model get the one within the limit.
            self.callback_handler.callbacks.insert(0, _Events(protection))

    @property
    def penalty(self) -> Penalty | None:
        """The one that the trainer was given."""
        return self._protection.penalty

    @penalty.setter
    def penalty(self, penalty: Penalty) -> None:
        self._protection.penalty = penalty

    @property
    def limit(self) -> DriftLimit | None:
        """What keeps `max_drift`, once training has begun or `consolidate` has been called."""
        return self._protection.limit

    def report(self) -> Report:
        """Measure the drift of each kind now, on all the inputs that were set aside."""
        engines.place_model(self)
        return self._protection.report()

    def drift(self) -> float:
        """The largest drift of any kind now, in nats a prediction."""
        return self.report().drift

    def consolidate(self, dataset: Any = None, **options: Any) -> None:
        """Protect a finished task, by default the training data, from the present weights on.

        Under a limit it adds a kind, which stands in place of those that the model would write.
        Without one, the penalty measures all of it. Every process passes the whole data set.
        `options` are the keywords of `Penalty.consolidate`.
        """
        self._require_support()
        engines.place_model(self)
        options = {"optimizer": self.optimizer} | options
        run = self._run(options.pop("group", self._group), trl_rows.templates_strings(self))
        rows = collation.old_rows(self, dataset)
        if self._protection.max_drift is None:
            with run.writing():
                rows = collation.all_batches(self, run.model, run.group, rows, options)
        with engines.without_autocast(self):
            self._protection.consolidate(run, rows, options)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        self._require_support()
        folder = resume_from_checkpoint
        if folder is True:
            folder = get_last_checkpoint(self.args.output_dir)
        if resume_from_checkpoint and not (folder and Path(folder).is_dir()):
            return super().train(resume_from_checkpoint, *args, **kwargs)  # which refuses it
        self._start(Path(folder) if folder else None)
        self._training = True
        try:
            with nullcontext() if self.limit is None else freeze_statistics(self.model):
                result = super().train(resume_from_checkpoint, *args, **kwargs)
            self._protection.end(self._group)
            if self._last_checkpoint_is_unmeasured and self.limit is not None:
                self.control.should_training_stop = True
                self._save_checkpoint(self.model_wrapped, None)
                self._finish_current_push()
        except BaseException as error:
            self._protection.save_after(error, self._save_interrupted, self._group)
            raise
        finally:
            self._training = False
        result.metrics.update(self._protection.logs())
        return result

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        if self.is_deepspeed_enabled:  # whose engine has stepped by the time that this returns
            with engines.added_to_last_loss(self, self._protection.loss):
                return super().training_step(*args, **kwargs)
        loss = super().training_step(*args, **kwargs)
        if self.accelerator.sync_gradients:  # the last batch of an optimizer step
            scaler = self.accelerator.scaler
            self._protection.backward(1.0 if scaler is None else scaler.get_scale())
        return loss

    def evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        if self._may_be_final:
            self._protection.finish()
        return super().evaluate(*args, **kwargs)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "train_loss" in logs and not self.args.load_best_model_at_end:
            self._protection.finish()  # training has ended, perhaps early
        if "loss" in logs and self.penalty is not None:
            logs["penalty"] = training.current_value(self.penalty)
        if "loss" in logs or "train_loss" in logs:
            logs.update(self._protection.logs())
        super().log(logs, *args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        # The output folder itself is what gets pushed to a hub, and gets none of limpet's files.
        if not _internal_call or output_dir is None:
            return super().save_model(output_dir, _internal_call)
        if self._may_be_final:
            self._protection.finish()
            self._finish_current_push()  # or this checkpoint would not be pushed
        super().save_model(output_dir, _internal_call)
        checkpoints.write(self._protection, Path(output_dir), writes=self.args.should_save)
        self._last_checkpoint_is_unmeasured = not self._may_be_final

    @property
    def _may_be_final(self) -> bool:
        """Whether the present weights may be the run's result: its last, or its best."""
        args = self.args
        selects = args.metric_for_best_model is not None and args.save_strategy != "no"
        under_way = self._training and self.limit is not None
        return under_way and (selects or self.control.should_training_stop)

    @property
    def _group(self) -> Any:
        return training.whole_group(self.args.world_size)

    def _start(self, folder: Path | None) -> None:
        engines.place_model(self)
        run, protection = self._run(self._group), self._protection
        checkpoint = None if folder is None else checkpoints.read(folder, self._group)
        saves = self.args.save_strategy != "no" and self.args.metric_for_best_model is None
        self._last_checkpoint_is_unmeasured = checkpoint is not None and saves
        if protection.max_drift is not None and not protection.has_inputs(run):
            if not self._by_default and checkpoint is None:
                raise UnsupportedError(_NO_INPUTS)
            if self._by_default and (checkpoint is None or checkpoint.limit is None):
                warnings.warn(f"This run has no limit. {_NO_INPUTS}", LimpetWarning, stacklevel=3)
                return
        if protection.max_drift is not None and self.limit is None:
            training_data.try_a_batch(self)
        protection.start(run, checkpoint)

    def _run(self, group: Any, template: bool = True) -> Run:
        args, steps = self.args, self.args.max_steps
        if steps <= 0:
            with suppress(TypeError):  # a stream without `max_steps`, which the trainer refuses
                examples = len(self.train_dataset) * args.num_train_epochs  # type: ignore[arg-type]
                steps = math.ceil(examples / self.get_total_train_batch_size(args))
        model = self.model if self.penalty is None else self.penalty.model
        new, tokens = training_data.some_texts(self, model)
        return Run(
            model,
            collation.tokenizer_of(self),
            partial(collation.prepared, self, model, group, template=template),
            group=group,
            seed=args.seed,
            autocast=engines.autocast_dtype(self),
            steps=steps if steps > 0 else None,
            batch_size=args.train_batch_size * args.gradient_accumulation_steps,
            tokens=tokens,
            new=new,
        )

    def _save_interrupted(self) -> Path:
        """Not as a checkpoint, for a step may be half done. The underscore keeps it off the hub."""
        folder = Path(self.args.output_dir or ".", f"_interrupted-{self.state.global_step}")
        super().save_model(str(folder), _internal_call=True)
        return folder

    def _require_support(self) -> None:
        engines.require_supported(self)
        if self.penalty is not None:
            training.require_trained_model(self.penalty, self.model)


class _Events(TrainerCallback):
    def __init__(self, protection: Protection) -> None:
        self._protection = protection

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._protection.step()
        if state.global_step >= state.max_steps:  # ahead of the last log
            self._protection.finish()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._protection.finish()
