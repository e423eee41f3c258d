"""Reading a bounded part of a kind's examples, without duplicates, and setting some aside."""

import hashlib
import pickle
import random
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import accumulate, islice
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, IterableDataset

from limpet.data.batches import Batch, Whole, count_examples, is_empty, take
from limpet.data.huggingface import is_text
from limpet.data.nesting import is_sequence, leaves, tensors, to_device
from limpet.data.packing import unpacked
from limpet.distributed.gathering import whole_weights
from limpet.distributed.processes import Processes
from limpet.errors import BadTypeError, BadValueError
from limpet.limit.keep import Keep
from limpet.support.modes import evaluating
from limpet.support.seeding import seeded
from limpet.support.tensors import raw_bytes
from limpet.task.cutting import Cutting
from limpet.task.finished import check_data_arguments
from limpet.task.running import Runner
from limpet.weights.parameters import unwrap

MOST_EXAMPLES = 4096
_MOST_READ = 65_536  # examples of a stream, from which those are drawn
_HELD_OUT_SHARE = 4
_HELD_OUT_EXAMPLES = 1024
_HELD_OUT_TEXTS, _HELD_OUT_TOKENS = 64, 8192
_CURVATURE_TOKENS = 65_536  # of each process
_ENOUGH_BATCHES = 8
_NEW_BATCHES = 12
_CPU = torch.device("cpu")


class Split(NamedTuple):
    """Lists of batches that share no example, and a hash of all the examples in any order."""

    train: list[Batch]
    held_out: list[Batch]
    digest: str


class _Hashed(NamedTuple):
    batch: Batch
    hashes: list[bytes]
    """One for each example, or a single one if the batch cannot be cut."""


def shared_split(model: nn.Module, name: str, keep: Keep, processes: Processes) -> Split:
    """Of the first process's examples, so that none trains on what another sets aside."""
    with processes.all_or_none():
        # A loader of Accelerate waits for the other processes to read theirs.
        if processes.rank == 0 or isinstance(keep.examples, DataLoader):
            keep = _read(name, keep)
        with whole_weights(model):
            own = _split(model, name, keep) if processes.rank == 0 else None
        first = processes.gather(own)[0]
    assert first is not None
    return first


def split(model: nn.Module, name: str, keep: Keep) -> Split:
    """The same examples give the same split, whatever the random streams hold."""
    return _split(model, name, _read(name, keep))


def _read(name: str, keep: Keep) -> Keep:
    """With lists of batches. Those that a model wrote are bounded and in order already."""

    def read(batches: Any) -> list[Batch]:
        _require_batches(name, keep, batches)
        with _seeded(batches):
            drawn = batches if isinstance(batches, list) and not keep.private else _drawn(batches)
        _require_batches(name, keep, drawn)
        return drawn

    held_out = [] if keep.held_out is None else read(keep.held_out)
    return replace(keep, examples=read(keep.examples), held_out=held_out)


def _split(model: nn.Module, name: str, keep: Keep) -> Split:
    seen: set[bytes] = set()
    held_out, train = (
        _distinct(model, keep, each, seen) for each in (keep.held_out, keep.examples)
    )
    if not held_out:
        train, held_out = _set_aside(train)
    if not (train and held_out):
        raise BadValueError(
            f"A part of the kind {name!r} is set aside to measure the drift on, so it needs two "
            f"different examples or more (two batches, if they cannot be cut), but has {len(seen)}."
        )
    digest = keep.digest or hashlib.sha256(b"".join(sorted(seen))).hexdigest()
    return Split(_enough([b for b, _ in train], 8), [b for b, _ in held_out], digest)


def first_batches(batches: Iterable[Batch] | None) -> list[Batch]:
    """Copies of a few. An iterator is left alone, for the training loop may need all of it."""
    if batches is None or isinstance(batches, Iterator):
        return []
    check_data_arguments(batches, None, None)
    with _seeded(batches):
        first = islice(_shuffled(batches, random.Random(0)) or batches, _NEW_BATCHES)
        return [to_device(batch, _CPU, copy=True, widened=False) for batch in first]


def for_curvature(batches: list[Batch]) -> list[Batch]:
    """The first batches, up to a number of tokens whatever the texts' length."""
    tokens = accumulate(batch["input_ids"].numel() if is_text(batch) else 0 for batch in batches)
    return batches[: 1 + sum(count < _CURVATURE_TOKENS for count in tokens)]


def examples_in(batch: Batch) -> int:
    """The length of its first tensor, which is near enough to size a sample by."""
    return next((len(tensor) for tensor in tensors(batch) if tensor.ndim), 1)


def _set_aside(hashed: list[_Hashed]) -> tuple[list[_Hashed], list[_Hashed]]:
    """A quarter of the batches or, where they are few, of each one's examples."""
    if len(hashed) >= _ENOUGH_BATCHES or all(len(hashes) < 4 for _, hashes in hashed):
        if len(hashed) == 1:
            hashed = [_rows(hashed[0], [row]) for row in range(len(hashed[0].hashes))]
        quarter = hashed[: max(1, len(hashed) // _HELD_OUT_SHARE)]
        count = len(_enough([batch for batch, _ in quarter], 1))
        return hashed[count:], hashed[:count]
    train, held_out = [], []
    for each in hashed:
        order = sorted(range(len(each.hashes)), key=each.hashes.__getitem__)
        count = len(order) // _HELD_OUT_SHARE
        train.append(_rows(each, order[count:]))
        held_out += [_rows(each, order[:count])] if count else []
    return train, held_out


def _rows(hashed: _Hashed, rows: list[int]) -> _Hashed:
    if len(rows) == len(hashed.hashes):
        return hashed
    return _Hashed(take(hashed.batch, torch.tensor(rows)), [hashed.hashes[row] for row in rows])


def _enough(batches: Sequence[Batch], times: int) -> list[Batch]:
    """The first few. Long texts make many predictions each, so fewer of them will do."""
    examples = tokens = 0
    for count, batch in enumerate(batches, start=1):
        examples += examples_in(batch)
        if isinstance(batch, Mapping) and isinstance(labels := batch.get("labels"), Tensor):
            tokens += int((labels != -100).sum()) if labels.ndim == 2 else 0
        enough_text = examples >= _HELD_OUT_TEXTS * times and tokens >= _HELD_OUT_TOKENS * times
        if enough_text or examples >= _HELD_OUT_EXAMPLES * times:
            return list(batches[:count])
    return list(batches)


def _distinct(model: nn.Module, keep: Keep, drawn: list[Batch], seen: set[bytes]) -> list[_Hashed]:
    """Without the examples whose hashes are in `seen`, which gains the others."""
    runner, found = Runner(unwrap(model), keep.forward), []
    cutting = Cutting(runner, whole_batches=keep.whole_batches)
    with torch.inference_mode(False), torch.enable_grad(), evaluating(model):
        for batch in (part for each in drawn for part in unpacked(each, pad=keep.forward is None)):
            if is_empty(batch):
                continue
            is_whole = keep.whole_batches or isinstance(
                cutting.prepare(batch, widened=False), Whole
            )
            runner.clear()
            inputs = batch if keep.forward or is_whole else _inputs(batch)
            rows = [] if is_whole else range(count_examples(batch))
            hashes = [_hash(take(inputs, slice(row, row + 1))) for row in rows] or [_hash(inputs)]
            if new := {each: row for row, each in enumerate(hashes) if each not in seen}:
                found.append(_rows(_Hashed(batch, hashes), sorted(new.values())))
                seen.update(new)
    return found


def _require_batches(name: str, keep: Keep, batches: Any) -> None:
    first = batches[0] if isinstance(batches, list) and batches else torch.zeros(())
    if batches is None or (keep.forward is None and not tensors(first)):
        raise BadTypeError(
            f"The kind {name!r} needs batches of tensors. To make them from strings, chats or "
            "rows, or to change one of a language model's own kinds, pass it through "
            "`own_kinds(model, tokenizer, keep)` of limpet.integrations.transformers."
        )
    check_data_arguments(batches, keep.likelihood, keep.forward)


@contextmanager
def _seeded(batches: Any) -> Iterator[None]:
    """As `seeded`, with a loader's own generators too, which training may draw from as well."""
    owners = [batches, *(getattr(batches, name, None) for name in ("sampler", "batch_sampler"))]
    with seeded(), ExitStack() as stack:
        for owner in (*owners, getattr(owners[-1], "sampler", None)):
            if isinstance(generator := getattr(owner, "generator", None), torch.Generator):
                stack.callback(generator.set_state, generator.get_state())
                generator.manual_seed(0)
        yield


def _drawn(batches: Iterable[Batch]) -> list[Batch]:
    """Copies, in random order, drawn evenly from all or from the start of a long stream."""
    draws, kept, most, read = random.Random(0), list[Batch](), MOST_EXAMPLES, 0
    shuffled = _shuffled(batches, draws)
    for place, batch in enumerate(batches if shuffled is None else shuffled):
        if place == 0:
            most = max(_ENOUGH_BATCHES, MOST_EXAMPLES // max(1, examples_in(batch)))
        if (slot := place if place < most else draws.randrange(place + 1)) < most:
            kept[slot : slot + 1] = [to_device(batch, _CPU, copy=True, widened=False)]
        read += max(1, examples_in(batch))
        if len(kept) == most and (shuffled is not None or read >= _MOST_READ):
            break
    draws.shuffle(kept)
    return kept


def _shuffled(batches: Iterable[Batch], draws: random.Random) -> Iterable[Batch] | None:
    """In an order that no sampler's state changes. None if it can only be read from its start."""
    if isinstance(batches, Sequence):
        return (batches[place] for place in draws.sample(range(len(batches)), len(batches)))
    if not isinstance(batches, DataLoader) or isinstance(batches.dataset, IterableDataset):
        return None
    if batches.batch_size is None or type(batches).__iter__ is not DataLoader.__iter__:
        return None
    size = len(batches.dataset) if isinstance(batches.dataset, Sized) else 0
    places = sorted(islice(batches.sampler, max(size, _MOST_READ)))  # which may have no end
    places = draws.sample(places, len(places))
    return DataLoader(
        batches.dataset, batches.batch_size, sampler=places, collate_fn=batches.collate_fn
    )


def _inputs(batch: Batch) -> Batch:
    """Two examples with one input are the same to the drift, whatever their labels."""
    if isinstance(batch, Mapping):
        return {key: batch[key] for key in batch if key not in ("labels", "label")} or batch
    return batch[0] if is_sequence(batch) else batch


def _hash(example: Batch) -> bytes:
    """Of its values without padding."""
    if isinstance(example, Mapping):
        example = [_unpadded(example, key) for key in sorted(example, key=str)]
    digest = hashlib.blake2b(digest_size=16)
    for tensor in tensors(example):
        for part in tensor.unbind() if tensor.is_nested else [tensor.to_dense()]:
            digest.update(raw_bytes(part))
    plain = []
    for leaf in leaves(example):
        if isinstance(leaf, str | int | float | list | tuple):
            plain.append(leaf)
        elif leaf is not None and not tensors(leaf):
            digest.update(_serialised(leaf))
    digest.update(repr(plain).encode())
    return digest.digest()


def _serialised(leaf: Any) -> bytes:
    """An array, an image or another object that `forward=` reads."""
    try:
        return pickle.dumps(leaf, protocol=4)
    except (pickle.PicklingError, AttributeError, TypeError):
        return repr(getattr(leaf, "__dict__", leaf)).encode()


def _unpadded(example: Mapping[Any, Any], key: Any) -> Any:
    values = example[key]
    for name in sorted(map(str, example), key=len, reverse=True):
        if name.endswith("attention_mask") and str(key).startswith(name[: -len("attention_mask")]):
            mask = example[name]
            fits = isinstance(values, Tensor) and values.shape == getattr(mask, "shape", None)
            return values[mask != 0] if fits else values
    return values
