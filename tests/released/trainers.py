"""Training runs that the release left halfway, each with a penalty of two tasks."""

import lightning
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import limpet
from limpet.integrations.lightning import PenaltyCallback
from limpet.integrations.transformers import PenaltyTrainer
from tests.released.penalties import dense, settle, task


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = settle(dense(), 0)

    def forward(self, x, labels=None):
        logits = self.net(x)
        loss = {} if labels is None else {"loss": F.cross_entropy(logits, labels)}
        return loss | {"logits": logits}


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = settle(dense(), 0)

    def training_step(self, batch, index):
        return F.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return optimizer_of(self)


def optimizer_of(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def weights(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach()


def transformers_trainer(folder):
    """Four steps, and a checkpoint after the second."""
    model = Classifier()
    arguments = transformers.TrainingArguments(
        str(folder),
        per_device_train_batch_size=7,
        num_train_epochs=4,
        save_steps=2,
        lr_scheduler_type="constant",
        use_cpu=True,
        disable_tqdm=True,
    )
    return PenaltyTrainer(
        model,
        arguments,
        train_dataset=[{"x": x, "labels": y} for x, y in zip(*task(4), strict=True)],
        optimizers=(optimizer_of(model), None),
        penalty=limpet.Penalty(model, limpet.KroneckerFisher(), strength=3.0),
    )


def lightning_penalty(module):
    return limpet.Penalty(module.net, limpet.KroneckerFisher(), strength=3.0, anchors="each")


def fit(module, penalty, epochs, checkpoint=None):
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        callbacks=[PenaltyCallback(penalty)],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(module, DataLoader(TensorDataset(*task(4)), 4), ckpt_path=checkpoint)
    return trainer
