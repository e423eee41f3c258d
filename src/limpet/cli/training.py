"""The trainer that `limpet finetune` sets up."""

import hashlib
import json
import math
import os
import random
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import peft
import torch
import transformers

from limpet.cli import examples, models, saving
from limpet.cli.job import Job, log
from limpet.cli.model_options import KeptFile
from limpet.errors import BadValueError, MismatchError
from limpet.integrations.transformers import PenaltyTrainer
from limpet.support.writing import write_atomically
from limpet.text.encoding import Example, pad

_LEAST_STEPS, _MOST_EPOCHS = 60, 5
_LORA_RANK, _LORA_ALPHA = 8, 16  # with a fixed alpha, one learning rate suits every rank


@dataclass(frozen=True)
class Settings:
    max_drift: float
    steps: int | None
    epochs: float | None
    learning_rate: float | None
    batch_size: int
    max_length: int
    lora_rank: int | None
    full: bool
    seed: int


def fine_tune(
    job: Job,
    source: models.Source,
    place: models.Placement,
    sample: examples.Sample,
    files: list[KeptFile],
    settings: Settings,
) -> None:
    tokenizer, length = source.tokenizer, source.max_length(settings.max_length)
    data = sample.split(tokenizer, length)
    keep = examples.kept(files, tokenizer, length, settings.seed)
    identity = asdict(settings) | {
        "model": source.name,
        "data": data.digest,
        "keep": hashlib.sha256(
            json.dumps([(n, k.examples, k.max_drift) for n, k in keep.items()]).encode()
        ).hexdigest(),
        "dtype": str(place.dtype),
        "load_in_4bit": place.four_bit,
        "processes": job.processes,
    }
    if job.is_main:
        _require_same_run(job, identity)

    transformers.set_seed(settings.seed)
    model = _trainable_model(source, place, settings)
    if model.num_parameters() > 2e9:
        model.gradient_checkpointing_enable()
    held_out = examples.batches(data.held_out, tokenizer, settings.batch_size)
    before = examples.mean_loss(model, held_out)

    batch = settings.batch_size * job.processes
    steps = _steps(settings, len(data.train) / batch)
    trainer = PenaltyTrainer(
        model,
        _arguments(job, model, place, settings, steps),
        data_collator=partial(pad, padding=tokenizer.eos_token_id or 0),
        train_dataset=_Epochs(data.train, steps * batch),
        processing_class=tokenizer,
        callbacks=[_Progress(job)],
        max_drift=settings.max_drift,
        keep=keep,
        reference="base" if source.adapter else "start",
    )
    trainer.remove_callback(transformers.PrinterCallback)
    log.info(
        "Training %d steps of %d on %d examples, at a learning rate of %.2g. %d are held out.",
        *(steps, batch, len(data.train), trainer.args.learning_rate, len(data.held_out)),
    )
    if checkpoint := job.output.last_checkpoint():
        log.info("Resuming from %s", checkpoint.name)
    trainer.train(checkpoint and str(checkpoint))

    report, after = trainer.report(), examples.mean_loss(model, held_out)
    gain = (
        f"Gain: {before - after:.3f} nats a token on {len(data.held_out)} held-out examples, "
        f"whose loss went from {before:.3f} to {after:.3f}."
    )
    job.report = replace(report, notes=[*report.notes, gain])
    trainer.save_model(str(job.output.files))
    if job.is_main:
        (job.output.files / "training_args.bin").unlink()  # a pickle, with this machine's paths
        saving.describe(
            job.output.files, tokenizer, job.report, base=source.whole, verb="Fine-tuned"
        )


def _require_same_run(job: Job, identity: dict[str, Any]) -> None:
    file = job.output.work / "run.json"
    if job.output.last_checkpoint() is None:
        write_atomically(file, json.dumps(identity).encode())
    began = json.loads(file.read_text())
    if changed := [key.replace("_", "-") for key in identity if identity[key] != began.get(key)]:
        raise MismatchError(
            f"The run in {job.output.folder} differs from this one in: {', '.join(changed)}. "
            "Resume it with the same command, or choose another --out."
        )


def _trainable_model(source: models.Source, place: models.Placement, settings: Settings) -> Any:
    if source.adapter:
        if settings.full or settings.lora_rank not in (None, getattr(source.adapter, "r", None)):
            raise BadValueError(
                f"{source.name} is an adapter, which goes on training as it is. Leave --full and "
                "--lora-rank out."
            )
        return models.load(source, place, trainable=True)
    if settings.full:  # small updates would be lost in 16 bits, which autocast uses instead
        return models.load(source, replace(place, dtype=torch.float32))
    model = models.load(source, place)
    lora = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.lora_rank or _LORA_RANK,
        lora_alpha=_LORA_ALPHA,
        target_modules="all-linear",
    )
    return peft.get_peft_model(model, lora)


def _steps(settings: Settings, an_epoch: float) -> int:
    epochs = settings.epochs or min(max(1, _LEAST_STEPS / an_epoch), _MOST_EPOCHS)
    return settings.steps or max(1, round(epochs * an_epoch))


def _arguments(
    job: Job, model: Any, place: models.Placement, settings: Settings, steps: int
) -> Any:
    # Adam's step should shrink as 1 / width. This gives the usual 2e-4 and 2e-5 at 4,096.
    width = model.config.get_text_config().hidden_size
    rate = (1e-4 if settings.full else 1e-3) * min(1, 768 / width)
    if place.device.type != "cpu":
        os.environ["ACCELERATE_TORCH_DEVICE"] = str(place.device)
    return _OnOneDevice(
        str(job.output.checkpoints),
        chosen_device=str(place.device),
        max_steps=steps,
        learning_rate=settings.learning_rate or rate,
        warmup_steps=min(math.ceil(steps / 15), steps - 1, 100),
        per_device_train_batch_size=settings.batch_size,
        train_sampling_strategy="sequential",
        seed=settings.seed,
        use_cpu=place.device.type == "cpu",
        bf16=settings.full and place.dtype == torch.bfloat16,
        fp16=place.dtype == torch.float16 and place.device.type != "cpu",
        remove_unused_columns=False,
        dataloader_pin_memory=False,
        logging_steps=min(math.ceil(steps / 20), 10),
        logging_first_step=True,
        save_steps=min(math.ceil(steps / 6), 200),
        disable_tqdm=True,
        report_to="none",
    )


@dataclass
class _OnOneDevice(transformers.TrainingArguments):
    """The trainer would take the first GPU, and spread batches over all the others."""

    chosen_device: str = "cpu"

    @property
    def device(self) -> torch.device:
        found = super().device  # which also starts the process group
        return found if self.use_cpu else torch.device(self.chosen_device)

    @property
    def n_gpu(self) -> int:
        return min(super().n_gpu, 1)


class _Epochs(torch.utils.data.Dataset[Example]):
    """The examples, pass after pass, in orders that take no memory as a random sampler's does."""

    def __init__(self, train: examples.Shuffled, length: int) -> None:
        self._train, self._length = train, length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Example:
        if index >= self._length:
            raise IndexError(index)
        count = len(self._train)
        epoch, position = divmod(index, count)
        stride = random.Random(epoch).randrange(count)
        while math.gcd(stride, count) != 1:  # so that an epoch reaches every example once
            stride += 1
        return self._train[(epoch + stride * position) % count]


class _Progress(transformers.TrainerCallback):
    def __init__(self, job: Job) -> None:
        self._job = job

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        logs = kwargs["logs"]
        if "loss" in logs:
            shown = ", ".join(f"{key} {logs[key]:.3f}" for key in ("loss", "drift") if key in logs)
            log.info("Step %d of %d: %s", state.global_step, state.max_steps, shown)

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        args.distributed_state.wait_for_everyone()
        if self._job.is_main:
            self._job.output.mark_complete(state.global_step)
