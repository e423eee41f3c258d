"""Building a user's model, and checking that it fits the tasks."""

import torch
from torch import Tensor, nn

from limpet.lab.factories import find_factory
from limpet.lab.settings import Settings


def build_own_model(name: str, settings: Settings, sample: Tensor, outputs: int) -> nn.Module:
    """The factory's model, on the device of `sample`, which is a few inputs."""
    factory = find_factory(name)
    if factory.digest != settings.model_code:
        raise ValueError(
            f"The code of the model {name!r} differs from the code that these settings were made "
            "with. Start again; on a cluster, give the workers the same code and restart them."
        )
    shape = tuple(sample.shape[1:])
    offered = {"input_shape": shape, "outputs": outputs, "hidden": settings.hidden}
    try:
        model = factory.build(**{argument: offered[argument] for argument in factory.arguments})
        if not isinstance(model, nn.Module):
            raise TypeError(f"it returned {type(model).__name__}, not a torch.nn.Module")
        with torch.no_grad():  # also gives lazy layers their sizes
            logits = model.to(sample.device).eval()(sample)
    except Exception as error:  # the user's code may raise anything
        raise ValueError(
            f"The model {name!r} failed ({type(error).__name__}: {error}). It must take a batch "
            f"of float32 inputs, each of shape {shape}."
        ) from error
    found = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
    if found != (len(sample), outputs):
        raise ValueError(
            f"For {len(sample)} examples, the model {name!r} returned {found}. It must return a "
            f"tensor of shape {(len(sample), outputs)}: a logit for every class of every task."
        )
    return model
