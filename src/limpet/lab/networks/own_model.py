"""Building a user's model, and checking that it fits the tasks."""

from weakref import WeakSet

import torch
from torch import Tensor, nn

from limpet.errors import BadValueError, MismatchError
from limpet.lab.networks.factories import find_factory
from limpet.lab.settings import Settings
from limpet.lab.user_code.importing import user_errors

_TRAINED: WeakSet[torch.UntypedStorage] = WeakSet()


class _CheckedModel(nn.Module):
    def __init__(self, model: nn.Module, name: str) -> None:
        super().__init__()
        self.model, self._name = model, name

    def forward(self, inputs: Tensor) -> Tensor:
        # A model may change its input in place, and the tasks' examples are read many times.
        logits = self.model(inputs.clone())
        if not isinstance(logits, Tensor):
            raise BadValueError(
                f"In training mode, the model {self._name!r} returned {type(logits).__name__}. "
                "It must return the logits alone."
            )
        return logits


def build_own_model(name: str, settings: Settings, sample: Tensor, outputs: int) -> nn.Module:
    """The factory's model, on the device of `sample`, which is a few inputs."""
    factory = find_factory(name)
    if factory.digest != settings.model_code:
        raise MismatchError(
            f"The code of the model {name!r} differs from the code that these settings were made "
            "with. Start again; on a cluster, give the workers the same code and restart them."
        )
    shape = tuple(sample.shape[1:])
    offered = {"input_shape": shape, "outputs": outputs, "hidden": settings.hidden}
    remedy = f"It must take a batch of float32 inputs, each of shape {shape}."
    with user_errors(f"The model {name!r} failed", remedy):
        model = factory.build(**{argument: offered[argument] for argument in factory.arguments})
        if not isinstance(model, nn.Module):
            raise TypeError(f"it returned {type(model).__name__}, not a torch.nn.Module")
        with torch.no_grad():  # also gives lazy layers their sizes
            logits = model.to(sample.device).eval()(sample.clone())
    found = tuple(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
    if found != (len(sample), outputs):
        raise BadValueError(
            f"For {len(sample)} examples, the model {name!r} returned {found}. It must return a "
            f"tensor of shape {(len(sample), outputs)}: a logit for every class of every task."
        )
    _require_trainable(model, name)
    _require_fresh(model, name)
    return _CheckedModel(model, name)


def _require_trainable(model: nn.Module, name: str) -> None:
    if not any(each.requires_grad for each in model.parameters()):
        raise BadValueError(f"The model {name!r} has no trainable parameter. Unfreeze some.")
    for layer in model.modules():
        if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.sparse:
            raise BadValueError(
                f"The model {name!r} has sparse gradients, which the lab's optimizers can't take. "
                "Build its embeddings with sparse=False."
            )


def _require_fresh(model: nn.Module, name: str) -> None:
    """A layer that outlives a run would start the next one already trained."""
    changing: dict[str, Tensor]
    changing = {key: each for key, each in model.named_parameters() if each.requires_grad}
    changing |= {key: each for key, each in model.named_buffers() if key.endswith("running_mean")}
    for key, tensor in changing.items():
        if tensor.untyped_storage() in _TRAINED:
            raise BadValueError(
                f"The model {name!r} reuses {key!r}, which an earlier run has trained. Make the "
                "function build its layers, or take a copy.deepcopy of those that it loads once."
            )
    _TRAINED.update(tensor.untyped_storage() for tensor in changing.values())
