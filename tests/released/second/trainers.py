"""Training runs under `max_drift` that the release left halfway. Documented names only."""

import lightning
import peft
import tokenizers
import torch
import transformers
from torch.utils.data import DataLoader, TensorDataset

import limpet
from limpet.integrations.lightning import PenaltyCallback
from limpet.integrations.transformers import PenaltyTrainer
from tests.released.penalties import settle, wave
from tests.released.second.penalties import LIMIT, new_task, old_inputs
from tests.released.trainers import Classifier, Module

HALF, STEPS = 12, 24
WORDS = ["<s>", "<end>", *"abcdef"]
BOS, EOS, CONTEXT = 0, 1, 8
RUNS = ("own-text", "old-data", "penalty")


def tokenizer():
    words = tokenizers.models.WordLevel({word: i for i, word in enumerate(WORDS)}, "a")
    backend = tokenizers.Tokenizer(words)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="<end>", pad_token="<end>"
    )


def language_model():
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS),
        hidden_size=8,
        intermediate_size=8,
        num_hidden_layers=1,
        num_attention_heads=2,
        max_position_embeddings=CONTEXT,
        bos_token_id=BOS,
        eos_token_id=EOS,
    )
    base = settle(transformers.LlamaForCausalLM(config), 0)
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["v_proj", "down_proj"]))
    for place, (name, parameter) in enumerate(model.named_parameters()):
        if "lora_A" in name:
            parameter.data = 0.3 * wave(parameter.shape, place)
    return model


def transformers_trainer(run, folder, *, old=True):
    """A checkpoint after HALF of its STEPS. `old` says whether it is given the old data."""
    arguments = transformers.TrainingArguments(
        str(folder),
        learning_rate=0.02,
        max_steps=STEPS,
        save_steps=HALF,
        lr_scheduler_type="constant",
        use_cpu=True,
        disable_tqdm=True,
    )
    if run == "own-text":
        rows = [{"input_ids": row, "labels": row} for row in torch.tensor([[BOS, 2, 3, 2, 3]] * 8)]
        model, options = language_model(), {"processing_class": tokenizer()}
    else:
        rows = [{"x": x, "labels": y} for x, y in zip(*new_task(), strict=True)]
        model, options = Classifier(), {}
    if run == "penalty":
        options["penalty"] = limpet.Penalty(model, limpet.KroneckerFisher(), strength=1.0)
    trainer = PenaltyTrainer(model, arguments, train_dataset=rows, max_drift=LIMIT, **options)
    if old and run != "own-text":
        trainer.consolidate([{"x": x} for x in old_inputs(256, 1)])
    return trainer


class LightningClassifier(Module):
    def __init__(self):
        super().__init__()
        self.steps = []

    def forward(self, x):
        return self.net(x)

    def on_train_batch_start(self, batch, index):
        self.steps.append(self.global_step)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.02)


def fit(*callbacks, checkpoint=None, old=True):
    module, callback = LightningClassifier(), PenaltyCallback(max_drift=LIMIT)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=STEPS,
        callbacks=[callback, *callbacks],
        logger=False,
        enable_checkpointing=bool(callbacks),
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    if old:
        callback.consolidate(trainer, old_inputs(512, 1).split(32))
    trainer.fit(module, DataLoader(TensorDataset(*new_task()), 8), ckpt_path=checkpoint)
    return module, callback
