"""Old data as batches, made as the trainer makes those of its training data."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset
from transformers import DataCollatorWithPadding, default_data_collator
from transformers.utils.import_utils import is_datasets_available

from limpet.errors import BadValueError
from limpet.integrations import old_data

_TEXT_KEYS = {"input_ids", "attention_mask", "labels"}


def own_share(trainer: Any, dataset: Any) -> Any:
    """Accelerate's loaders would repeat examples to even the shares out, or drop some."""
    rank, processes = trainer.args.process_index, trainer.args.world_size
    if _is_own_text(dataset):
        return dataset[rank::processes]
    dataset, collator = _prepared(trainer, dataset)
    stream = isinstance(dataset, IterableDataset)
    if stream and rank > 0:
        return []
    return DataLoader(
        dataset,
        trainer.args.per_device_train_batch_size,
        sampler=None if stream else range(rank, len(dataset), processes),
        collate_fn=collator,
        num_workers=trainer.args.dataloader_num_workers,
    )


def drawn_batches(trainer: Any, dataset: Any) -> list[Any]:
    """Of examples in random order, and small enough that some can be set aside."""
    seed = trainer.args.seed
    if _is_own_text(dataset):
        return old_data.drawn(dataset, seed, old_data.examples_in)
    dataset, collator = _prepared(trainer, dataset)
    if isinstance(dataset, IterableDataset):
        examples = old_data.drawn(dataset, seed, lambda _: 1)
    else:
        examples = [dataset[i] for i in old_data.drawn(range(len(dataset)), seed, lambda _: 1)]
    size = max(1, min(trainer.args.per_device_train_batch_size, len(examples) // 4))
    return [collator(examples[start : start + size]) for start in range(0, len(examples), size)]


def able_to_pad(collator: Any) -> Any:
    """A tokenizer that is passed to write with makes the trainer pad, which GPT-2's cannot."""
    cannot = type(collator) is DataCollatorWithPadding and collator.tokenizer.pad_token is None
    return default_data_collator if cannot else collator


def try_a_batch(trainer: Any) -> None:
    """So that a fault in the training data shows now, and not after minutes of writing."""
    if not isinstance(trainer.train_dataset, IterableDataset):
        with torch.random.fork_rng([]):
            next(iter(trainer.get_train_dataloader()), None)


def _prepared(trainer: Any, dataset: Any) -> tuple[Any, Callable[[list[Any]], Any]]:
    if dataset is None or isinstance(dataset, DataLoader | str | Mapping):
        raise BadValueError(
            "`consolidate` needs a data set of single examples, such as `train_dataset`, or what "
            "`own_text` wrote. For batches that are collated already, call `penalty.consolidate`."
        )
    # TRL's SFTTrainer tokenises, applies the chat template and masks prompts ahead of its collator.
    if dataset is not trainer.train_dataset and not getattr(trainer, "_skip_prepare_dataset", True):
        import datasets

        dataset = trainer._prepare_dataset(
            datasets.Dataset.from_list(dataset) if isinstance(dataset, list) else dataset,
            trainer.processing_class,
            trainer.args,
            False,
            trainer._formatting_func,
            "old",
        )
    if _is_table(dataset):
        return trainer._remove_unused_columns(dataset, "consolidation"), trainer.data_collator
    return dataset, trainer._get_collator_with_removed_columns(
        trainer.data_collator, "consolidation"
    )


def _is_own_text(dataset: Any) -> bool:
    first = dataset[0] if isinstance(dataset, list) and dataset else None
    return (
        isinstance(first, dict)
        and first.keys() == _TEXT_KEYS
        and all(isinstance(value, Tensor) and value.ndim == 2 for value in first.values())
    )


def _is_table(dataset: Any) -> bool:
    if not is_datasets_available():
        return False
    import datasets

    return isinstance(dataset, datasets.Dataset)
