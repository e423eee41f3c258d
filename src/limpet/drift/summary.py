"""A kind's report, from the divergences of its predictions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from limpet.data import huggingface
from limpet.data.batches import Batch
from limpet.data.nesting import is_sequence
from limpet.distributed.processes import Processes
from limpet.drift.report import Example, KindReport, Token
from limpet.drift.statistics import Divergences, corrected, estimate, is_noise

Decode = Callable[[Sequence[int]], list[str]]

_WORST, _MOST_LABELS, _MOST_OF_AN_EXAMPLE = 5, 16, 512
_MEANS = frozenset(("agrees", "loss_change"))


class Summary:
    """Collects forward passes. `inputs` gives an example's batch and its row there, by index."""

    def __init__(self, model: nn.Module, inputs: Callable[[int], tuple[Batch, int]]) -> None:
        self._model, self._inputs = model, inputs
        self._writes_text = huggingface.writes_text(model)
        self._indices: list[int] = []
        self._totals: dict[str, Tensor | int] = {}
        self._sums = [torch.zeros(0, 4, device="cpu")]
        self._columns: list[dict[str, Tensor]] = []

    def add(self, indices: Sequence[int], found: Divergences) -> None:
        unseen = torch.zeros_like(found.kl) if found.unseen is None else found.unseen
        row = found.example + len(self._indices)
        columns = {"row": row, "weight": found.weight, "kl": found.kl, "unseen": unseen}
        columns |= found.details
        for name in _MEANS.intersection(columns):
            self._totals[name] = self._totals.get(name, 0) + (columns[name] * found.weight).sum()
        most = _MOST_OF_AN_EXAMPLE * found.examples
        if len(row) > most and not self._writes_text:  # pixels, say: a sample serves for the tail
            drawn = torch.randperm(len(row), generator=torch.Generator(), device="cpu")[:most]
            drawn = drawn.sort().values.to(row.device, non_blocking=True)
            columns = {name: column[drawn] for name, column in columns.items()}
        self._columns.append(columns)
        self._sums.append(found.by_example())
        self._indices += indices

    def report(
        self, processes: Processes, limit: float | None, decode: Decode | None
    ) -> KindReport:
        own, own_sums = _joined(self._columns), torch.cat([each.cpu() for each in self._sums])
        numbers = {name: column for name, column in own.items() if column.ndim == 1}
        parts = processes.gather((numbers, own_sums))
        totals = processes.gather({name: float(total) for name, total in self._totals.items()})
        every, sums = _joined([part for part, _ in parts]), torch.cat([part for _, part in parts])
        drift, error, predictions = estimate(sums)

        def each(columns: dict[str, Tensor]) -> Tensor:
            kl = columns["kl"] - columns["unseen"] * is_noise(sums)
            return (kl / columns["weight"]).clamp_min(0)

        def mean(name: str) -> float | None:
            total = sum(part.get(name, 0.0) for part in totals)
            return total / predictions if name in every else None

        first = sum(len(part) for _, part in parts[: processes.rank])
        drifts = (corrected(sums) / sums[:, 0]).nan_to_num(0).clamp_min(0)[first:][: len(own_sums)]
        worst = []
        for row in drifts.argsort(descending=True, stable=True)[:_WORST].tolist():
            columns = {name: column[own["row"] == row] for name, column in own.items()}
            example = Example(first + self._indices[row], float(drifts[row]))
            if len(columns["row"]):
                inputs = self._inputs(self._indices[row])
                worst.append(
                    self._quoted(example, *inputs, columns | {"kl": each(columns)}, decode)
                )
        worst = [example for part in processes.gather(worst) for example in part]
        ranked = each(every).sort().values
        shares = {"median": 0.5, "p99": 0.99, "max": 1.0}
        return KindReport(
            drift,
            error,
            limit,
            mean("agrees"),
            mean("loss_change"),
            predictions,
            sorted(worst, key=lambda example: -example.drift)[:_WORST],
            examples=int((sums[:, 0] > 0).sum()),
            tail={k: float(ranked[round(q * (len(ranked) - 1))]) for k, q in shares.items()},
            end_of_turn=self._end_of_turn(every),
        )

    def _end_of_turn(self, columns: dict[str, Tensor]) -> dict[str, float] | None:
        if "target_then" not in columns or not self._writes_text:
            return None
        tokens = torch.tensor(huggingface.end_tokens(self._model), dtype=torch.long, device="cpu")
        ends = torch.isin(columns["target"], tokens)
        then, now = (float(columns[name][ends].mean()) for name in ("target_then", "target_now"))
        return {"base": then, "tuned": now} if ends.any() else None

    def _quoted(
        self,
        example: Example,
        batch: Batch,
        row: int,
        columns: dict[str, Tensor],
        decode: Decode | None,
    ) -> Example:
        decode = decode or (lambda ids: [f"⟨{each}⟩" for each in ids])
        ids, places = _input_ids(batch, row)
        tokens = [Token(text) for text in decode(ids)] if ids else []
        if "top_then" not in columns:
            return replace(example, tokens=tokens)
        values = {name: column.tolist() for name, column in columns.items()}
        is_text = self._writes_text
        names = (
            (lambda ids: [decode([each])[0] for each in ids])
            if is_text
            else partial(huggingface.class_names, self._model)
        )

        def token(i: int, text: str | None = None) -> Token:
            base, tuned = (
                list(zip(names(values[top][i]), values[f"{top}_probability"][i], strict=True))
                for top in ("top_then", "top_now")
            )
            if text is None:
                text = names([values["target"][i]])[0] if "target" in values else base[0][0]
            return Token(text, values["kl"][i], base, tuned)

        count, separator = len(values["kl"]), [Token("\n→ ")] * bool(tokens)
        if is_text and huggingface.is_encoder_decoder(self._model):
            texts = decode(values["target"]) if "target" in values else [None] * count
            return replace(
                example, tokens=tokens + separator + list(map(token, range(count), texts))
            )
        shown = [places.get(position + is_text) for position in values["position"]]
        if (is_text or count > 1) and None not in shown:
            for i, place in enumerate(shown):
                assert place is not None
                tokens[place] = token(i, tokens[place].text)
            return replace(example, tokens=tokens, prompt_ids=ids[: shown[0]] * is_text)
        largest = sorted(columns["kl"].argsort(descending=True)[:_MOST_LABELS].tolist())
        labels = [each for i in largest for each in (Token(" "), token(i))][1:]
        return replace(example, tokens=tokens + separator + labels)


def _joined(parts: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
    """The columns that all have, on the CPU."""
    parts = [part for part in parts if part]
    names = [name for name in parts[0] if all(name in part for part in parts)] if parts else []
    return {name: torch.cat([part[name] for part in parts]).cpu() for name in names}


def _input_ids(batch: Batch, row: int) -> tuple[list[int], dict[int, int]]:
    """An example's tokens without padding, and the place among them of each position."""
    features: Any = batch[0] if is_sequence(batch) else batch
    keys = features if isinstance(features, Mapping) else ()
    key = next((key for key in keys if str(key).endswith("input_ids")), None)
    if key is None or features[key].ndim != 2 or row >= len(features[key]):
        return [], {}
    ids, mask = features[key][row], features.get(key.replace("input_ids", "attention_mask"))
    present = mask[row] != 0 if mask is not None and mask.ndim == 2 else torch.ones_like(ids)
    positions = present.nonzero().flatten().tolist()
    return ids[positions].tolist(), {position: i for i, position in enumerate(positions)}
