"""Loading several experts of one base model as values for the weights of one merged model."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import peft
import torch
from safetensors import safe_open
from torch import Tensor, nn
from transformers.utils.hub import cached_file

from limpet import Adapter
from limpet.cli import models
from limpet.cli.models import Placement, Source
from limpet.errors import BadValueError, MismatchError, UnsupportedError
from limpet.limit.projection import adapter_origins, base_origins
from limpet.weights.lora import adapted_layers, adapters_of

_FACTOR = re.compile(r"\.lora_(embedding_)?[AB](\.weight)?$")
# Other initialisations, such as PiSSA, change the base when the adapter is loaded.
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")
_SCALING = 2


class Loaded(NamedTuple):
    model: Any
    base: Any
    """None if it lies under the model's adapter."""
    origins: list[tuple[Tensor, Tensor]]
    weights: list[dict[Tensor, Tensor]]
    """For each expert."""


def find(names: Sequence[str], base: str | None) -> list[Source]:
    """They must agree on the base and the tokenizer. An adapter names the base for all."""
    adapters = {name: models.find(name, base) for name in names if models.is_adapter(name)}
    base = next((each.base for each in adapters.values()), base)
    if base is None:
        raise BadValueError("Whole models do not name their base model. Give that with --base.")
    sources = [adapters.get(name) or models.find(name, base) for name in names]
    first = sources[0]
    for place, source in enumerate(sources):
        if source.name in [each.name for each in sources[:place]]:
            raise BadValueError(f"{source.name} is given twice. Put all its data in one file.")
        if source.base != first.base:
            raise MismatchError(
                f"{source.name} was tuned from {source.base}, and {first.name} from "
                f"{first.base}. Experts need one base. If these are one model, give it with --base."
            )
        ours, theirs = source.tokenizer, first.tokenizer
        if (ours.get_vocab(), ours.chat_template) != (theirs.get_vocab(), theirs.chat_template):
            raise MismatchError(
                f"{source.name} has another vocabulary or chat template than {first.name}, and a "
                "merged model has one of each. Tune the experts with the same tokenizer."
            )
    return sources


def load(sources: Sequence[Source], place: Placement) -> Loaded:
    """Plain LoRA adapters give an adapter, and anything else a whole model."""
    if all(map(_is_lora_on_the_base, sources)) and (loaded := _as_adapter(sources, place)):
        return loaded
    if place.four_bit:
        raise BadValueError(
            "Only plain LoRA adapters can be merged on a quantised base. Leave --load-in-4bit out."
        )
    return _as_whole_model(sources, place)


def _is_lora_on_the_base(source: Source) -> bool:
    config = source.adapter
    if not isinstance(config, peft.LoraConfig) or config.layer_replication:
        return False
    return config.init_lora_weights in _PLAIN_INITIALISATIONS


def _as_adapter(sources: Sequence[Source], place: Placement) -> Loaded | None:
    """One adapter of the summed rank. An expert's lower factor is zero outside its own rows.

    None if an expert has more than the factors of plain LoRA layers.
    """
    base, experts = models.load_whole(sources[0].whole, place), []
    for source in sources:
        adapted = models.add_adapter(base, source)
        with safe_open(cached_file(source.name, "adapter_model.safetensors"), "pt") as file:
            if adapted_layers(adapted).others or not all(map(_FACTOR.search, file.keys())):
                return None
        experts.append(_adapters(adapted))
        base = adapted.unload()
    ranks = [max(len(adapter.down) for adapter in expert.values()) for expert in experts]
    config = peft.LoraConfig(
        r=sum(ranks),
        lora_alpha=_SCALING * sum(ranks),
        target_modules=sorted(set().union(*experts)),
        fan_in_fan_out=any(source.adapter.fan_in_fan_out for source in sources),
        task_type="CAUSAL_LM",
    )
    model = peft.get_peft_model(base, config)
    weights: list[dict[Tensor, Tensor]] = [{} for _ in experts]
    with torch.no_grad():
        for name, merged in _adapters(model).items():
            merged.up.zero_()
            for number, expert in enumerate(experts):
                if (own := expert.get(name)) is not None:
                    rows = slice(start := sum(ranks[:number]), start + len(own.down))
                    merged.up[:, rows] = own.up * (own.scale / _SCALING)
                    down = weights[number][merged.down] = torch.zeros_like(merged.down)
                    down[rows] = own.down
    return Loaded(model, None, adapter_origins(model), weights)


def _adapters(model: Any) -> dict[str, Adapter]:
    layers = adapted_layers(model.get_base_model()).plain
    return {name: next(adapters_of(layer)) for name, layer in layers.items()}


def _as_whole_model(sources: Sequence[Source], place: Placement) -> Loaded:
    model, base = (models.load_whole(sources[0].require_base(), place) for _ in range(2))
    states = []
    for source in sources:
        expert = _whole(source, replace(place, device=torch.device("cpu")))
        states.append(state := expert.state_dict())
        if _shapes(state) != _shapes(base.state_dict()):
            raise MismatchError(
                f"The weights of {source.name} have other names or shapes than those of its base "
                f"{source.base}. Give the model that it was tuned from with --base."
            )
        if not expert.get_input_embeddings().weight.equal(expert.get_output_embeddings().weight):
            _untie_head(model)
    own = model.state_dict(keep_vars=True)
    weights = [{own[name]: values for name, values in state.items()} for state in states]
    return Loaded(model, base, base_origins(model, base), weights)


def _whole(source: Source, place: Placement) -> Any:
    if source.adapter is None:
        return models.load(source, place)
    try:
        model = models.load(source, place)
        _untie_head(model)  # or an adapter on the head would be merged into the embeddings too
        return model.merge_and_unload()
    except (AttributeError, NotImplementedError) as error:
        raise UnsupportedError(
            f"PEFT cannot write the adapter {source.name} into its base's weights, so it cannot "
            f"be merged ({error})."
        ) from error


def _untie_head(model: Any) -> None:
    model.config.tie_word_embeddings = False
    for layer in model.get_output_embeddings().modules():
        if isinstance(layer, nn.Linear):
            layer.weight = nn.Parameter(layer.weight.detach().clone())


def _shapes(state: dict[str, Tensor]) -> dict[str, torch.Size]:
    return {name: values.shape for name, values in state.items()}
