"""Which tokens of a row the losses of TRL's trainers count."""

from collections.abc import Mapping
from typing import Any

from limpet.text.encoding import as_row, examples_of
from limpet.text.features import holds_media


def templates_strings(trainer: Any) -> bool:
    """TRL trains on prompts that are strings as they are, without the chat template."""
    return not any(kind.__module__.startswith("trl.") for kind in type(trainer).__mro__)


def is_sft(trainer: Any) -> bool:
    if templates_strings(trainer):
        return False
    from trl.trainer.sft_trainer import SFTTrainer

    return isinstance(trainer, SFTTrainer)


def labelled_as_sft(trainer: Any, given: Any) -> Any:
    """Unless it is told otherwise, `SFTTrainer` trains on the user's turns too."""
    args, row = trainer.args, as_row(given)
    if holds_media(row):
        return row
    if "labels" in row:  # which it prefers to the masks
        return {name: row[name] for name in row.keys() - {"completion_mask", "assistant_masks"}}
    if isinstance(given, Mapping) and "input_ids" not in row:
        if trainer._formatting_func is not None:
            row = {"text": trainer._formatting_func(given)}
        elif args.dataset_text_field in row and not {"prompt", "messages"} & row.keys():
            row = {"text": row[args.dataset_text_field]}
    if args.assistant_only_loss or (trainer.completion_only_loss and "messages" not in row):
        return row
    if "input_ids" in row:
        return {name: row[name] for name in row.keys() - {"completion_mask"}}
    example, *others = examples_of(trainer.processing_class, row, template=False)
    return {"input_ids": example["input_ids"]} if "labels" in example and not others else row
