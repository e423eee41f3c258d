"""A `Penalty`, or a limit on forgetting, in Hugging Face's `Trainer`."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from limpet import Budget, Penalty, freeze_statistics
from limpet.distributed.processes import Processes
from limpet.errors import BadValueError, UnsupportedError
from limpet.extend import is_sharded
from limpet.integrations import old_data, training
from limpet.integrations.extras import from_extra
from limpet.integrations.guard import Guard, default_penalty
from limpet.support import headers

with from_extra("transformers"):
    import accelerate  # noqa: F401 (Trainer would miss it only later)
    from transformers import Trainer, TrainerCallback
    from transformers.trainer_utils import get_last_checkpoint

    from limpet.integrations.transformers import engines, feeding

PENALTY_FILE = "penalty.safetensors"
BUDGET_FILE = "budget.safetensors"


class PenaltyTrainer(Trainer):
    """A `Trainer` that minimises `loss + penalty()`, or the loss under a limit on forgetting.

    The penalty's gradient enters once an optimizer step, under loss scaling and before clipping.
    Its value is logged as `penalty`, and is no part of `loss` or `eval_loss`. Checkpoints hold it
    as `penalty.safetensors`. To extend another trainer, name this class first:
    `class MyTrainer(PenaltyTrainer, SFTTrainer)`.

    Args:
        penalty: A `Penalty` on the model that is trained. Other arguments go to the trainer.
        max_drift: The model ends within this many nats a prediction of the one that it began as,
            on its own text or on the data given to `consolidate`. A `Budget` steers `penalty`. With
            no `penalty`, the trainer makes one and distils as well. It logs `drift` and `strength`.

    Example:
        >>> trainer = PenaltyTrainer(
        ...     model, args, train_dataset=new, processing_class=tokenizer, max_drift=0.05
        ... )
        >>> trainer.train()
        >>> trainer.drift()
    """

    model: nn.Module

    def __init__(
        self,
        *args: Any,
        penalty: Penalty | None = None,
        max_drift: float | None = None,
        **kwargs: Any,
    ) -> None:
        self._guard = training.guard_for(penalty, max_drift)
        super().__init__(*args, **kwargs)
        self.penalty = default_penalty(self.model) if penalty is None else penalty
        self._require_support()
        if self._guard is not None:
            self.data_collator = feeding.able_to_pad(self.data_collator)
            each = self.args.per_device_train_batch_size
            self._guard.set_batch(each * self.args.gradient_accumulation_steps, each)
            # First, so that callbacks which save or upload the model get the one within the limit.
            self.callback_handler.callbacks.insert(0, _Steps(self, self._guard))

    @property
    def budget(self) -> Budget | None:
        """What keeps `max_drift`, once training has begun or `consolidate` has been called."""
        return None if self._guard is None else self._guard.budget

    def drift(self) -> float:
        """Measure the drift now, in nats a prediction, on all the inputs that were set aside."""
        if self._guard is None:
            raise BadValueError("The trainer measures drift only with `max_drift=`. See `Drift`.")
        with self._measuring():
            return self._guard.drift()

    def consolidate(self, dataset: Any = None, **options: Any) -> None:
        """Measure a finished task, by default the training data, with the trainer's collator.

        Under `max_drift` this data is protected in place of the model's own text, from the present
        weights on: up to 4,096 examples are drawn, and a part is set aside to measure the drift.
        Under several processes, each calls this with the whole data set and measures its share.
        `options` are the keywords of `Penalty.consolidate`.
        """
        self._require_support()
        engines.shard_now(self)
        dataset = self.train_dataset if dataset is None else dataset
        options = {"optimizer": self.optimizer, "group": self._group} | options
        with self._measuring():
            if self._guard is None:
                self.penalty.consolidate(feeding.own_share(self, dataset), **options)
                return
            split = old_data.shared(partial(feeding.drawn_batches, self, dataset), options["group"])
            self._guard.protect(self.penalty, split, options)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        self._require_support()
        engines.shard_now(self)
        folder = resume_from_checkpoint
        if folder is True:
            folder = get_last_checkpoint(self.args.output_dir)
        if folder and Path(folder).is_dir():
            self._resume(Path(folder))
        elif resume_from_checkpoint:  # which the trainer refuses, and before any writing
            return super().train(resume_from_checkpoint, *args, **kwargs)
        if self._guard is None:
            return super().train(resume_from_checkpoint, *args, **kwargs)
        if self._guard.budget is None:
            feeding.try_a_batch(self)
            with self._measuring():
                self._guard.protect_own_text(
                    self.penalty,
                    self.model,
                    self.processing_class,
                    steps=self._planned_steps(),
                    seed=self.args.seed,
                    group=self._group,
                )
        with freeze_statistics(self.model):
            result = super().train(resume_from_checkpoint, *args, **kwargs)
        result.metrics.update(self._guard.logs())
        return result

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        if self.is_deepspeed_enabled:  # whose engine has stepped by the time that this returns
            with engines.added_to_last_loss(self, self._own_loss):
                return super().training_step(*args, **kwargs)
        loss = super().training_step(*args, **kwargs)
        if self.accelerator.sync_gradients:  # the last batch of an optimizer step
            scaler = self.accelerator.scaler
            scale = 1.0 if scaler is None else scaler.get_scale()
            if self._guard is not None:
                self._guard.distil(scale)
            self.penalty.backward(scale)
        return loss

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            logs["penalty"] = training.current_value(self.penalty)
        if self._guard is not None and ("loss" in logs or "train_loss" in logs):
            if "train_loss" in logs and not self.args.load_best_model_at_end:
                with self._measuring():  # training has ended, perhaps early
                    self._guard.finish()
            logs.update(self._guard.logs())
        super().log(logs, *args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        super().save_model(output_dir, _internal_call)
        # Only checkpoints: the output folder itself is what gets pushed to a hub.
        if not _internal_call or output_dir is None:
            return
        if self.args.should_save:
            Path(output_dir).mkdir(parents=True, exist_ok=True)
        elif not is_sharded(self.penalty.model):  # or else this process has a part to give
            return
        self.penalty.save(Path(output_dir, PENALTY_FILE))
        state = None if self.budget is None else self.budget.state_dict()
        if state is not None and self.args.should_save:
            headers.write(state, Path(output_dir, BUDGET_FILE))

    def _own_loss(self) -> Tensor:
        return self.penalty() + (0 if self._guard is None else self._guard.loss())

    @property
    def _group(self) -> Any:
        return training.whole_group(self.args.world_size)

    def _resume(self, folder: Path) -> None:
        file = folder / PENALTY_FILE
        exists = any(Processes(self._group).gather(file.exists()))  # all load it, or all raise
        load = partial(self.penalty.load, file) if exists else None
        training.resume(self.penalty, load, f"The checkpoint {folder}")
        if self._guard is not None and (folder / BUDGET_FILE).exists():
            self._guard.restore(self.penalty, headers.read(folder / BUDGET_FILE), self._group)

    def _planned_steps(self) -> int:
        args = self.args
        if args.max_steps <= 0:
            with suppress(TypeError):  # a stream without `max_steps`, which the trainer refuses
                examples = len(self.train_dataset) * args.num_train_epochs  # type: ignore[arg-type]
                return math.ceil(examples / self.get_total_train_batch_size(args))
        return max(args.max_steps, 0)

    @contextmanager
    def _measuring(self) -> Iterator[None]:
        """The model on its device, and in the precision of its weights."""
        args = self.args
        moves_late = args.fp16_full_eval or args.bf16_full_eval or self.is_deepspeed_enabled
        if moves_late and not (self.is_model_parallel or is_sharded(self.model)):
            self._move_model_to_device(self.model, args.device)  # as `train` will
        with _without_mixed_precision(self.model):
            yield

    def _require_support(self) -> None:
        engines.require_supported(self)
        if any(word in self.args.optim for word in ("lomo", "layerwise")):
            raise UnsupportedError(
                "The LOMO and layerwise optimizers step during the backward pass, before the "
                "penalty's gradient can be added. Choose another `optim`."
            )
        if self.model_init is not None:
            raise UnsupportedError(
                "`model_init` makes a new model for each run, which the penalty does not hold. "
                "Pass `model=`."
            )
        training.require_trained_model(self.penalty, self.model)


class _Steps(TrainerCallback):
    """Tells the guard of each optimizer step, and of the end."""

    def __init__(self, trainer: PenaltyTrainer, guard: Guard) -> None:
        self._measuring = trainer._measuring
        self._guard = guard

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        with self._measuring():
            self._guard.step()
            if state.global_step >= state.max_steps:  # ahead of the last evaluation and checkpoint
                self._guard.finish()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        with self._measuring():
            self._guard.finish(again=args.load_best_model_at_end)


@contextmanager
def _without_mixed_precision(model: Any) -> Iterator[None]:
    """Once it has trained, Accelerate leaves the model's `forward` wrapped in autocast."""
    module: nn.Module = getattr(model, "_orig_mod", model)
    if "_original_forward" not in vars(module):
        yield
        return
    wrapped, module.forward = module.forward, vars(module)["_original_forward"]
    try:
        yield
    finally:
        module.forward = wrapped
