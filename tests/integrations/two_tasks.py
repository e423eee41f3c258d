"""A classifier that learns a second task, in either trainer, and its drift by brute force."""

import copy

import lightning
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from limpet.integrations.lightning import PenaltyCallback
from limpet.integrations.transformers import PenaltyTrainer

LIMIT, RATE, BATCH = 0.02, 0.01, 16


def network(seed=0, *, batch_norm=False):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        norm = nn.BatchNorm1d(32) if batch_norm else nn.Identity()
        return nn.Sequential(nn.Linear(8, 32), norm, nn.Tanh(), nn.Linear(32, 3))


def inputs(count, seed, *, old):
    """Each task has four features of its own."""
    x = torch.randn(count, 8, generator=torch.Generator().manual_seed(seed))
    return x * ((torch.arange(8) < 4) == old)


OLD, FRESH, NEW = inputs(512, 1, old=True), inputs(4000, 2, old=True), inputs(64, 3, old=False)
LABELS = torch.where(NEW[:, 4] > 1, 1, 0) + torch.where(NEW[:, 5] > 1, 1, 0)


@torch.no_grad()
def drift(net, start=None, x=FRESH):
    then, now = (copy.deepcopy(each).eval()(x).double() for each in (start or network(), net))
    return float((then.softmax(1) * (then.log_softmax(1) - now.log_softmax(1))).sum(1).mean())


@torch.no_grad()
def gain(net):
    return float(F.cross_entropy(network()(NEW), LABELS) - F.cross_entropy(net(NEW), LABELS))


def pulled_back(start, tuned, is_within):
    """The furthest point on the line from one model to another that is within a limit."""
    ends, mixed = (start.state_dict(), tuned.state_dict()), copy.deepcopy(start)
    low, high = 0.0, 1.0
    for last in [False] * 10 + [True]:
        share = low if last else (low + high) / 2
        mixed.load_state_dict({name: v.lerp(ends[1][name], share) for name, v in ends[0].items()})
        low, high = (share, high) if is_within(mixed) else (low, share)
    return mixed


def loaded(state, **options):
    net = network(**options)
    net.load_state_dict({name.removeprefix("net."): value for name, value in state.items()})
    return net


def assert_near_the_limit(net, start=None):
    assert LIMIT / 4 < drift(net, start) < 1.25 * LIMIT


def holds_an_example(folder, examples):
    """Whether any file has the bytes of one, as float32 or as integers."""
    files = b"".join(file.read_bytes() for file in folder.rglob("*") if file.is_file())
    assert files
    kinds = [torch.float32] if examples.is_floating_point() else [torch.long, torch.int]
    return any(row.to(kind).numpy().tobytes() in files for row in examples for kind in kinds)


class Model(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x, labels=None):
        logits = self.net(x)
        loss = {} if labels is None else {"loss": F.cross_entropy(logits, labels)}
        return loss | {"logits": logits}


def rows(x):
    return [{"x": each} for each in x]


def trainer(folder, net=None, *, callbacks=None, ours=None, **changes):
    """`ours` are limpet's arguments. If there are none, it is a plain Trainer."""
    ours = {"keep": {"old": rows(OLD)}, "max_drift": LIMIT} if ours is None else ours
    settings = {
        "max_steps": 8,
        "learning_rate": RATE,
        "lr_scheduler_type": "constant",
        "per_device_train_batch_size": BATCH,
        "per_device_eval_batch_size": len(NEW),
        "save_strategy": "no",
        "use_cpu": True,
        "disable_tqdm": True,
    }
    args = transformers.TrainingArguments(str(folder), **settings | changes)
    new = [{"x": x, "labels": y} for x, y in zip(NEW, LABELS, strict=True)]
    kind = PenaltyTrainer if ours else transformers.Trainer
    return kind(Model(net or network()), args, None, new, new, callbacks=callbacks, **ours)


class Module(lightning.LightningModule):
    def __init__(self, net=None, rate=RATE):
        super().__init__()
        self.save_hyperparameters("rate")
        self.net = net or network()

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch):
        self.log("loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.Adam(
            [p for p in self.parameters() if p.requires_grad], self.hparams.rate
        )


def callback(old=OLD):
    loader = DataLoader(TensorDataset(old), BATCH, shuffle=True)
    return PenaltyCallback(max_drift=LIMIT, keep={"old": loader})


def fit(folder, *callbacks, module=None, resume=None, validate=False, **changes):
    settings = {
        "accelerator": "cpu",
        "max_epochs": 2,
        "default_root_dir": folder,
        "logger": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    fitter = lightning.Trainer(callbacks=list(callbacks), **settings | changes)
    new = DataLoader(TensorDataset(NEW, LABELS), BATCH)
    fitter.fit(module or Module(), new, new if validate else None, ckpt_path=resume)
    return fitter
