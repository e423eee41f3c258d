"""Running a causal language model for only the logits that count."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Self
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from limpet.data import huggingface
from limpet.drift.outcomes import Reduce, Rows, in_blocks
from limpet.drift.packing import Packed, pack
from limpet.errors import BadValueError
from limpet.support.modes import every_module
from limpet.support.precision import widen
from limpet.support.shapes import flash_attention

_CPU_LOGITS, _ACCELERATOR_LOGITS = 2**25, 2**26
_WINDOWS = ("max_position_embeddings", "sliding_window", "window_size", "attention_chunk_size")
_WORTH_PACKING = 0.85
_SHORT_ROW = 256


@dataclass
class _Traits:
    """What a model was found to allow, by comparison with its plain forward pass."""

    selects: bool = False
    """Its logits at a position depend only on the head's input there, and not on later tokens."""
    head_is_last: bool = False
    """It neither scales nor caps the head's outputs."""
    longest_packed_row: int = 0


_TRAITS: WeakKeyDictionary[nn.Module, tuple[int, _Traits]] = WeakKeyDictionary()


class CausalLM:
    """A hook gives the head only the states that count, and what follows it still runs."""

    def __init__(self, model: nn.Module, language_model: Any, traits: _Traits) -> None:
        self._model, self._inner, self._traits = model, language_model, traits
        self._head: nn.Module = language_model.get_output_embeddings()
        self._embeddings = next(language_model.get_input_embeddings().parameters())
        self.device = self._embeddings.device
        self.classes: int = language_model.config.get_text_config().vocab_size
        self._head_dtype = torch.float32

    @classmethod
    def of(cls, model: nn.Module) -> Self | None:
        """None for another model. The first call runs it on a few tokens."""
        inner: Any = huggingface.causal_model(model)
        if not hasattr(inner, "get_output_embeddings") or not huggingface.shifts_labels(model):
            return None
        structure = hash(tuple(map(id, every_module(model))))
        if _TRAITS.get(model, (None,))[0] != structure:
            _TRAITS[model] = structure, _Traits()
            # A model that fails on any of this is run in the plain way.
            with suppress(Exception), torch.no_grad():
                cls(model, inner, _TRAITS[model][1])._find_traits()
        traits = _TRAITS[model][1]
        return cls(model, inner, traits) if traits.selects else None

    def rows(self, batch: Mapping[str, Tensor], *, one_call: bool = False) -> Rows:
        """Of a batch on the CPU. With `one_call`, no module is called a second time."""
        targets, counted = huggingface.next_tokens(batch)
        run = partial(self._reduce, batch, counted, targets[counted], one_call)
        return Rows(counted, targets[counted].long().to(self.device, non_blocking=True), None, run)

    def _reduce(
        self,
        batch: Mapping[str, Tensor],
        counted: Tensor,
        targets: Tensor,
        one_call: bool,
        reduce: Reduce,
    ) -> list[Tensor]:
        most = _CPU_LOGITS if self.device.type == "cpu" else _ACCELERATOR_LOGITS
        size = max(most // self.classes, 1)
        # The backward pass can repeat the head, but not the model around it.
        one_call |= torch.is_grad_enabled() and not self._traits.head_is_last
        is_whole = one_call or len(targets) <= size
        logits, hidden, head = self._run(*self.inputs(batch, counted), None if is_whole else 1)
        if (wrong := (targets < 0) | (targets >= logits.shape[1])).any():
            raise BadValueError(
                f"The label {int(targets[wrong][0])} is out of range: the model has "
                f"{logits.shape[1]} tokens. Use its own tokenizer, and -100 to leave a token out."
            )
        if is_whole:
            return in_blocks(logits, reduce)

        def block(states: Tensor, start: int) -> list[Tensor]:
            return in_blocks(head(states), reduce, start)

        run = partial(checkpoint, block, use_reentrant=False) if torch.is_grad_enabled() else block
        results = [run(states, i * size) for i, states in enumerate(hidden.split(size))]
        return [torch.cat(column) for column in zip(*results, strict=True)]

    def inputs(self, batch: Mapping[str, Tensor], counted: Tensor) -> tuple[dict[str, Any], Tensor]:
        """Cut after the last prediction, with the flattened position of each prediction."""
        ends = torch.arange(1, counted.shape[1] + 1, device="cpu")
        lengths = (counted * ends).amax(1).clamp_min(1)
        length = int(lengths.max())
        ids, mask = batch["input_ids"][:, :length].long(), batch.get("attention_mask")
        inputs, counted = {"input_ids": ids}, counted[:, :length]
        if mask is not None and ((mask == 0) & (ends <= lengths[:, None])).any():
            inputs["attention_mask"] = mask[:, :length]
        elif len(ids) > 1 and self._traits.longest_packed_row:
            packed = pack(ids, lengths.tolist())
            fits = packed.input_ids.shape[1] <= self._traits.longest_packed_row
            if fits and packed.input_ids.numel() < _WORTH_PACKING * ids.numel():
                return self._packed_inputs(packed), packed.places[counted]
        return inputs, counted.flatten().nonzero().flatten()

    def _packed_inputs(self, packed: Packed) -> dict[str, Any]:
        mask = packed.attention_mask(self._embeddings.dtype, self.device)
        ids, positions, *_ = packed
        return {"input_ids": ids, "position_ids": positions, "attention_mask": mask}

    def _run(
        self, inputs: Mapping[str, Tensor], places: Tensor, most: int | None = None
    ) -> tuple[Tensor, Tensor, Callable[[Tensor], Tensor]]:
        """The first `most` logits, all hidden states, and a function from these to logits."""
        length, seen = inputs["input_ids"].shape[1], dict[str, Any]()

        def select(states: Tensor) -> Tensor:
            kind = states.device.type
            seen["autocast"] = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
            # Prompt tuning puts virtual tokens first.
            rows = states[:, -length:].flatten(0, 1)
            seen["hidden"] = rows.index_select(0, places.to(rows.device, non_blocking=True))
            return seen["hidden"][:most]

        def head(states: Tensor) -> Tensor:
            if not self._traits.head_is_last:
                return self._logits({"input_ids": inputs["input_ids"][:1, :1]}, lambda _: states)
            with torch.autocast(*seen["autocast"]):
                return self._head(states[None])[0]

        return self._logits(inputs, select), seen["hidden"], head

    def _logits(self, inputs: Mapping[str, Tensor], change: Callable[[Tensor], Tensor]) -> Tensor:
        with self._head.register_forward_pre_hook(lambda _, args: change(args[0])[None]):
            return self._call(inputs, use_cache=False)[0]

    def _call(self, inputs: Mapping[str, Tensor], **options: Any) -> Tensor:
        moved = {k: v.to(self.device, non_blocking=True, copy=True) for k, v in inputs.items()}
        is_slow = self.device.type == "cpu" and self._embeddings.itemsize == 2
        is_short = moved["input_ids"].shape[1] <= _SHORT_ROW
        with flash_attention(not (is_slow and is_short and torch.is_grad_enabled())):
            result = self._model(**moved, **options)
        return result["logits"] if isinstance(result, Mapping) else result

    def _find_traits(self) -> None:
        traits, config = self._traits, self._inner.config.get_text_config()
        ids = torch.tensor([[1, 2, 3, 4, 2, 1], [1, 2, 4, 1, 3, 3]], device="cpu")
        ids = ids * min(97, self.classes // 5)  # packing puts the first before the second
        with self._head_outputs(lambda logits: setattr(self, "_head_dtype", logits.dtype)):
            plain = self._call({"input_ids": ids})[:, -6:]
        places = torch.tensor([1, 3, 6, 7], device="cpu")
        selected, *_ = self._run({"input_ids": ids[:, :4]}, places)
        traits.selects = self._agree(selected, plain[:, :4].flatten(0, 1)[places])
        if not traits.selects:
            return

        def ramp(like: Tensor) -> Tensor:
            steps = torch.arange(like.shape[-1], device=like.device) % 64
            return (4 * steps - 128).to(like.dtype).expand_as(like).clone()

        packed = pack(ids, [6, 6])
        with self._head_outputs(ramp):
            logits, *_ = self._run({"input_ids": ids[:1, :1]}, places[:1] * 0)
        traits.head_is_last = logits.shape[1] == plain.shape[2] and logits.equal(ramp(logits))
        if not self._may_pack():
            return
        inputs, places = self._packed_inputs(packed), packed.places.flatten()
        together, *_ = self._run(inputs, places)
        # Recurrent and convolutional layers ignore the mask, by less than rounding may hide.
        other = packed.input_ids.clone()
        other[0, packed.places[0, 2:]] = 0
        changed, *_ = self._run(inputs | {"input_ids": other}, places)
        is_apart = torch.allclose(changed[6:], together[6:], rtol=0, atol=1e-5)
        if is_apart and self._agree(together, plain.flatten(0, 1)):
            windows = (getattr(config, name, None) for name in _WINDOWS)
            traits.longest_packed_row = min(
                [1024, *(n for n in windows if isinstance(n, int) and n)]
            )

    def _may_pack(self) -> bool:
        """Other kernels take no mask, and some adapters read the tokens or add their own."""
        adapters = [
            c for m in self._model.modules() for c in getattr(m, "peft_config", {}).values()
        ]
        return (
            self._inner.config._attn_implementation in ("sdpa", "eager")
            and "position_ids" in inspect.signature(type(self._inner).forward).parameters
            and not any(
                each.is_prompt_learning or getattr(each, "alora_invocation_tokens", None)
                for each in adapters
            )
        )

    @contextmanager
    def _head_outputs(self, hook: Callable[[Tensor], Tensor | None]) -> Iterator[None]:
        with self._head.register_forward_hook(lambda _, __, logits: hook(logits)):
            yield

    def _agree(self, fast: Tensor, plain: Tensor) -> bool:
        dtypes = (self._head_dtype, self._embeddings.dtype)
        tolerance = max(3e-3, *(8 * torch.finfo(dtype).eps for dtype in dtypes))
        if fast.shape != plain.shape:
            return False
        fast, plain = (widen(each).nan_to_num(neginf=0) for each in (fast, plain))
        return bool((fast - plain).norm() <= tolerance * plain.norm())
