"""A `Penalty` in Hugging Face's `Trainer`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset

from limpet import Penalty
from limpet.integrations import training
from limpet.integrations.extras import from_extra

with from_extra("transformers"):
    import accelerate  # noqa: F401 (Trainer would miss it only later)
    from transformers import Trainer
    from transformers.trainer_utils import get_last_checkpoint
    from transformers.utils.import_utils import is_datasets_available

PENALTY_FILE = "penalty.safetensors"


class PenaltyTrainer(Trainer):
    """A `Trainer` that minimises `loss + penalty()`.

    The penalty's gradient enters once an optimizer step, under loss scaling and before clipping.
    Its value is logged as `penalty`, and is no part of `loss` or `eval_loss`. Checkpoints hold it
    as `penalty.safetensors`. To extend another trainer, name this class first:
    `class MyTrainer(PenaltyTrainer, Seq2SeqTrainer)`.

    Args:
        penalty: A `Penalty` on the model that is trained. Other arguments go to the trainer.

    Example:
        >>> trainer = PenaltyTrainer(model, args, train_dataset=new_texts, penalty=penalty)
        >>> trainer.consolidate(old_texts)
        >>> trainer.train()
    """

    def __init__(self, *args: Any, penalty: Penalty, **kwargs: Any) -> None:
        self.penalty = training.require_penalty(penalty)
        super().__init__(*args, **kwargs)
        self._require_support()

    def consolidate(self, dataset: Any = None, **options: Any) -> None:
        """Measure a finished task, by default the training data, with the trainer's collator.

        Under several processes, each calls this with the whole data set and measures its share.
        `options` are the keywords of `Penalty.consolidate`.
        """
        self._require_support()
        dataset = self.train_dataset if dataset is None else dataset
        if dataset is None or isinstance(dataset, DataLoader):
            raise ValueError(
                "`consolidate` needs a data set of single examples, such as `train_dataset`. For "
                "batches that are collated already, call `penalty.consolidate`."
            )
        group = training.whole_group(self.args.world_size)
        with _without_mixed_precision(self.model):
            self.penalty.consolidate(
                self._own_share(dataset), **{"optimizer": self.optimizer, "group": group} | options
            )

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        self._require_support()
        folder = resume_from_checkpoint
        if folder is True:
            folder = get_last_checkpoint(self.args.output_dir)
        if folder and Path(folder).is_dir():
            file = Path(folder, PENALTY_FILE)
            load = partial(self.penalty.load, file) if file.exists() else None
            training.resume(self.penalty, load, f"The checkpoint {folder}")
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def training_step(self, *args: Any, **kwargs: Any) -> Tensor:
        loss = super().training_step(*args, **kwargs)
        if self.accelerator.sync_gradients:  # the last batch of an optimizer step
            scaler = self.accelerator.scaler
            self.penalty.backward(1.0 if scaler is None else scaler.get_scale())
        return loss

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs:
            logs["penalty"] = training.current_value(self.penalty)
        super().log(logs, *args, **kwargs)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        super().save_model(output_dir, _internal_call)
        # Only checkpoints: the output folder itself is what gets pushed to a hub.
        if _internal_call and output_dir is not None and self.args.should_save:
            self.penalty.save(Path(output_dir, PENALTY_FILE))

    def _require_support(self) -> None:
        if self.is_deepspeed_enabled or self.is_fsdp_enabled:
            raise ValueError(
                "DeepSpeed and FSDP shard the gradients or the parameters, and limpet needs them "
                "whole. Train with DistributedDataParallel, with LoRA if memory is short."
            )
        if any(word in self.args.optim for word in ("lomo", "layerwise")):
            raise ValueError(
                "The LOMO and layerwise optimizers step during the backward pass, before the "
                "penalty's gradient can be added. Choose another `optim`."
            )
        if self.model_init is not None:
            raise ValueError(
                "`model_init` makes a new model for each run, which the penalty does not hold. "
                "Pass `model=`."
            )
        training.require_trained_model(self.penalty, self.model)

    def _own_share(self, dataset: Any) -> Any:
        """Accelerate's loaders would repeat examples to even the shares out, or drop some."""
        collator = self.data_collator
        if _is_table(dataset):
            dataset = self._remove_unused_columns(dataset, "consolidation")
        else:
            collator = self._get_collator_with_removed_columns(collator, "consolidation")
        rank, processes = self.args.process_index, self.args.world_size
        stream = isinstance(dataset, IterableDataset)
        if stream and rank > 0:
            return []
        return _Flattened(
            dataset,
            self.args.per_device_train_batch_size,
            sampler=None if stream else range(rank, len(dataset), processes),
            collate_fn=partial(_a_row_each, collator),
            num_workers=self.args.dataloader_num_workers,
        )


def _a_row_each(collator: Callable[[list[Any]], Any], examples: list[Any]) -> list[Any]:
    """A row counts as one example, so those that the collator would pack go one at a time."""
    batch = collator(examples)
    tokens = batch.get("input_ids") if isinstance(batch, Mapping) else None
    if tokens is not None and len(tokens) < len(examples):
        return [collator([example]) for example in examples]
    return [batch]


class _Flattened(DataLoader[Any]):
    def __iter__(self) -> Any:
        return chain.from_iterable(super().__iter__())


def _is_table(dataset: Any) -> bool:
    if not is_datasets_available():
        return False
    import datasets

    return isinstance(dataset, datasets.Dataset)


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
