"""Loading causal language models and PEFT adapters, from safetensors alone."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from safetensors import SafetensorError
from transformers.utils.hub import cached_file

from limpet import Keep
from limpet.cli.job import log, require
from limpet.cli.output import Output
from limpet.comparison.architectures import require_comparable
from limpet.errors import (
    BadValueError,
    LimpetError,
    MismatchError,
    MissingFileError,
    UnreadableError,
    UnsupportedError,
)
from limpet.integrations.transformers import own_kinds

_GENERATIVE = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_NO_BASE = "{} does not name its base model. Give that with --base."


@dataclass(frozen=True)
class Placement:
    device: torch.device
    dtype: torch.dtype
    four_bit: bool
    dtype_is_auto: bool


def placement(device: str, dtype: str, four_bit: bool = False) -> Placement:
    """From the options. Under a launcher, each process takes the accelerator of its local rank."""
    if four_bit:
        require("quantization", "bitsandbytes")
    if device == "auto":
        device = str(torch.accelerator.current_accelerator(check_available=True) or "cpu")
    try:
        chosen = torch.device(device)
        if chosen.type != "cpu" and chosen.index is None:
            chosen = torch.device(chosen.type, int(os.environ.get("LOCAL_RANK", "0")))
        torch.ones(1, device=chosen).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise BadValueError(f"The device {device!r} can't be used: {_cause(error)}") from error
    if is_auto := dtype == "auto":
        dtype = "bfloat16" if _is_fast_in_bfloat16(chosen) else "float32"
    return Placement(chosen, getattr(torch, dtype), four_bit, is_auto)


def _is_fast_in_bfloat16(device: torch.device) -> bool:
    if device.type == "cpu":  # older versions of torch do not tell
        abilities: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
        return bool(abilities.get("avx512_bf16") or abilities.get("amx_bf16"))
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


@dataclass(frozen=True)
class Source:
    """A model as it was named, before any weights are read."""

    name: str  # an absolute path, or a name on the Hub
    base: str | None  # likewise
    adapter: Any  # PEFT's config, or None for a whole model
    tokenizer: Any
    added_tokens: bool = False

    @property
    def whole(self) -> str:
        """The model that holds the weights, or lies under the adapter."""
        return self.base if self.adapter and self.base else self.name

    def max_length(self, asked: int) -> int:
        config = _config(self.whole).get_text_config()
        return min(asked, getattr(config, "max_position_embeddings", None) or asked)

    def require_base(self) -> str:
        if self.base is None:
            raise BadValueError(_NO_BASE.format(self.name))
        return self.base


def find(name: str, base: str | None = None) -> Source:
    """Reads the configs and the tokenizers, and checks that the model and its base agree."""
    name = _resolved(name)
    adapter = None
    with _loading(name):
        if _file(name, "adapter_config.json"):
            adapter = peft.PeftConfig.from_pretrained(name)
    if adapter is not None:
        if adapter.task_type not in (None, "CAUSAL_LM"):
            raise UnsupportedError(f"{name} is an adapter for {adapter.task_type}, not CAUSAL_LM.")
        base = base or adapter.base_model_name_or_path
        if not base:
            raise BadValueError(_NO_BASE.format(name))
    if base is None:
        _config(name)
        return Source(name, None, None, _tokenizer(name))
    base = _resolved(base, "Give the base model with --base.")
    with _loading(base):
        if _file(base, "adapter_config.json"):
            raise BadValueError(f"The base {base} is an adapter. Give a whole model with --base.")
    kinds = [_config(model).model_type for model in (base, base if adapter else name)]
    if kinds[0] != kinds[1]:
        raise MismatchError(
            f"{name} has another architecture ({kinds[1]}) than its base {base} ({kinds[0]}). "
            "Give the model that it was tuned from with --base."
        )
    tokenizer = of_base = _tokenizer(base)
    if _file(name, "tokenizer_config.json"):
        tokenizer = _tokenizer(name)
    if not of_base.get_vocab().items() <= tokenizer.get_vocab().items():
        raise MismatchError(
            f"{name} has another tokenizer than its base {base}, so their predictions cannot be "
            "compared. Give the model that it was tuned from with --base."
        )
    return Source(name, base, adapter, tokenizer, len(tokenizer) > len(of_base))


def is_adapter(name: str) -> bool:
    with _loading(name):
        return _file(_resolved(name), "adapter_config.json") is not None


def load(source: Source, place: Placement, *, trainable: bool = False) -> Any:
    """A whole model, or one copy of the base with the adapter on it."""
    model = load_whole(source.whole, _without_rounding(source, place))
    return add_adapter(model, source, trainable=trainable) if source.adapter else model


def _without_rounding(source: Source, place: Placement) -> Placement:
    """A whole model may differ from its base by less than bfloat16 would round away."""
    is_whole_and_tuned = source.base and not source.adapter
    if place.dtype_is_auto and is_whole_and_tuned and _config(source.name).dtype != place.dtype:
        return replace(place, dtype=torch.float32)
    return place


def load_base(source: Source, tuned: Any, place: Placement) -> Any:
    """The base of a whole model. An adapter gives None: its base is under it."""
    if source.adapter:
        return None
    base = load_whole(source.require_base(), _without_rounding(source, place))
    require_comparable(base, tuned)
    return base


def load_whole(name: str, place: Placement) -> Any:
    log.info("Loading %s on %s in %s", name, place.device, str(place.dtype).removeprefix("torch."))
    options: dict[str, Any] = {}
    if place.four_bit:
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=place.dtype
        )
    with _loading(name):
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
            name,
            dtype=place.dtype,
            device_map={"": place.device},
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            **options,
        )
    model, found = loaded
    if missing := sorted(found["missing_keys"]):
        raise UnreadableError(f"{name} lacks weights of a causal language model: {missing[:3]}.")
    return model


def add_adapter(
    model: Any, source: Source, name: str = "default", *, trainable: bool = False
) -> Any:
    """`model` with the adapter, under `name`. It may be a `PeftModel` already."""
    log.info("Loading the adapter %s", source.name)
    with _loading(source.name):
        weights = _file(source.name, "adapter_model.safetensors")
    if weights is None:
        raise UnreadableError(
            f"{source.name} has no adapter_model.safetensors. limpet reads no pickles, such as "
            "adapter_model.bin: save the adapter again with PEFT's `save_pretrained`."
        )
    folder = str(Path(weights).parent)
    if source.added_tokens and len(source.tokenizer) > len(model.get_input_embeddings().weight):
        model.resize_token_embeddings(len(source.tokenizer))
    misfit = (
        f"The adapter {source.name} does not fit the architecture of {source.base}. Give the model "
        "that it was tuned from with --base."
    )
    try:
        with warnings.catch_warnings(action="ignore"), _loading(source.name, SafetensorError):
            if not isinstance(model, peft.PeftModel):
                model = peft.PeftModel.from_pretrained(model, folder, name, trainable)
            # Only this call tells which weights found no layer, and which layers no weights.
            found = model.load_adapter(folder, name, trainable)
    except LimpetError:
        raise
    except (RuntimeError, ValueError) as error:
        raise MismatchError(f"{misfit} ({_cause(error)})") from error
    if found.missing_keys or found.unexpected_keys:
        raise MismatchError(misfit)
    model.peft_config[name].base_model_name_or_path = source.base
    return model


def kinds_of_base(
    model: Any, base: Any, tokenizer: Any, kept: dict[str, Keep], seed: int
) -> dict[str, Keep]:
    """The base's own kinds and the user's. With no `base`, it lies under `model`'s adapters."""
    if base is not None:
        return own_kinds(base, tokenizer, kept, seed=seed)
    kept = {name: replace(kind, reference="base") for name, kind in kept.items()}
    return own_kinds(model, tokenizer, kept, reference="base", seed=seed)


def _resolved(name: str, remedy: str = "Give a folder, or a name on the Hub.") -> str:
    path = Path(name).expanduser()
    if (work := Output(path).work).exists() and not list(path.glob("*config.json")):
        raise MissingFileError(
            f"{name} holds an unfinished run, in {work.name}. Let it end, or repeat its command, "
            "with --resume for finetune."
        )
    if path.is_dir():
        return str(path.resolve())
    if path.exists() or path.is_absolute() or name.startswith(".") or name.count("/") > 1:
        raise MissingFileError(f"There is no model folder {name}. {remedy}")
    return name


def _file(name: str, file: str) -> str | None:
    return cached_file(name, file, _raise_exceptions_for_missing_entries=False)


def _config(name: str) -> Any:
    with _loading(name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    classes = config.architectures or _GENERATIVE
    if config.is_encoder_decoder or not any(each.endswith(_GENERATIVE) for each in classes):
        raise UnsupportedError(
            f"{name} has the architecture {classes[0]}, and the commands take causal language "
            "models. Use limpet from Python for others."
        )
    return config


def _tokenizer(name: str) -> Any:
    with _loading(name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what some models give without its files
        raise UnreadableError(f"{name} has no tokenizer. Save one there with `save_pretrained`.")
    return tokenizer


@contextmanager
def _loading(name: str, caught: type[Exception] = Exception) -> Iterator[None]:
    """Transformers raises errors of many classes for a damaged or incomplete folder."""
    try:
        yield
    except (LimpetError, torch.OutOfMemoryError):
        raise
    except caught as error:
        raise UnreadableError(
            f"Could not load {name}: {_cause(error)} Expected a folder or a name on the Hub with "
            "a config, a tokenizer and weights in safetensors."
        ) from error


def _cause(error: Exception) -> str:
    return " ".join(str(error).split())[:400]
