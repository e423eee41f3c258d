"""`Drift` and `Budget`, alike on a sharded model and a plain one."""

import copy
import warnings
from functools import partial
from unittest import mock

import torch
import torch.nn.functional as F
import transformers as hf

import limpet
from limpet.distributed import gathering
from limpet.errors import PulledBackWarning
from tests.drift.test_causal_lm import build, chats
from tests.helpers import data, shake
from tests.sharding.cases import network, penalty_on, train, weights


def measured(world, room):
    """With uneven and empty shards of the data, and with room for the whole model or for none."""
    model, plain = network(), network()
    world.spread(model, model.blocks)
    x, _ = data(9)
    with mock.patch.object(gathering, "free_memory", return_value=room):
        drift = limpet.Drift(model, world.share(x))
        at_first = drift()
        train(world, model, penalty_on(model, "diagonal"))
        model.zero_grad()
        model(x)  # after which the root's parameters look whole
        later = drift()
    (loss := drift.loss(9)).backward()
    state = drift.state_dict()
    plain.load_state_dict(weights(model))
    loaded = [limpet.Drift(each, None) for each in (model, plain)]
    for each in loaded:
        each.load_state_dict(state)
    assert later > 1e-3
    assert loaded[0].state_bytes == drift.state_bytes
    return {
        "drifts": torch.tensor([at_first, later, *(each() for each in loaded)]),
        "loss": loss,
        "gradients": {name: p.grad for name, p in model.named_parameters()},
    }


def language_model(world, room):
    """Its texts are packed, its head is a unit, and its layers are checkpointed."""
    model = build(hf.GPT2LMHeadModel, tie_word_embeddings=False).double().train()
    tuned, rows = shake(copy.deepcopy(model)), chats()
    for each in (model, tuned):
        each.gradient_checkpointing_enable()
        world.spread(each, [*each.transformer.h, each.lm_head])
    own = [rows[i] for (places,) in world.share(torch.arange(6)) for i in places]
    with mock.patch.object(gathering, "free_memory", return_value=room):
        drift = limpet.Drift(model, own).for_model(tuned)
        (loss := drift.loss(6)).backward()
        kind = drift.report()
    return {
        "report": torch.tensor([kind.drift, kind.error, kind.loss_change, kind.worst[0].drift]),
        "loss": loss,
        "gradients": {name: p.grad for name, p in tuned.named_parameters()},
    }


def kept_within(world, estimator, lora, every):
    """Measured at every step, the strength is steered. Never measured, `finish` pulls back."""
    model = network(lora)
    world.spread(model, model.blocks)
    penalty = penalty_on(model, estimator)
    penalty.consolidate(world.share(*data(9)))
    drift = limpet.Drift(model, world.share(data(7)[0]))
    budget = limpet.Budget(penalty, drift, limit=0.002, every=every)
    optimizer, (x, y) = torch.optim.SGD(model.parameters(), lr=0.1), data(12)
    for _ in range(5):
        optimizer.zero_grad()
        F.cross_entropy(model(world.even(x)), world.even(y)).backward()
        penalty.backward()
        optimizer.step()
        budget.step()
    resumed = limpet.Budget(penalty, limpet.Drift(model, None), limit=0.002, every=every)
    resumed.load_state_dict(budget.state_dict())
    model(x)
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always", PulledBackWarning)
        assert resumed.finish() <= 0.002
    assert told if every > 1 else penalty.strength > 0
    return {
        "history": torch.tensor(resumed.history),
        "outputs": model(x),
        "weights": weights(model),
    }


DRIFTS = {
    "drift, gathered": partial(measured, room=2**30),
    "drift, by units": partial(measured, room=0),
    "drift, language model": partial(language_model, room=2**30),
    "drift, language model by units": partial(language_model, room=0),
    "budget, steered": partial(kept_within, estimator="diagonal", lora=False, every=1),
    "budget, pulled back": partial(kept_within, estimator="kronecker", lora=False, every=99),
    "budget, pulled back, lora": partial(kept_within, estimator="low rank", lora=True, every=99),
}
