"""Scores of a tuned model against its base. It shares no code with limpet, and imports none."""

import copy
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice, takewhile
from pathlib import Path
from statistics import fmean, stdev

import torch
from corpora import DOCUMENTS, Corpora, Row

PIECES, ITEMS, ANSWERS, ANSWER_TOKENS = 24, 200, 32, 192
HELD_OUT = {"licences": 32, "tickets": 100, "wikisql": 32, "calls": 40}


def targets(row: Row) -> torch.Tensor:
    return torch.tensor([label for label in row["labels"][1:] if label != -100])


def continued(context: list[int], tokens: list[int]) -> Row:
    return {"input_ids": context + tokens, "labels": [-100] * len(context) + tokens}


@torch.no_grad()
def logits(model, rows: list[Row]) -> Iterator[tuple[int, torch.Tensor]]:
    """Each row's index, and the logits that predict its labels. A shared prefix is run once."""
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    body, head = inner.base_model, inner.get_output_embeddings()
    places = [[i for i, label in enumerate(r["labels"][1:]) if label != -100] for r in rows]
    columns = islice(zip(*(r["input_ids"] for r in rows), strict=False), min(p[0] for p in places))
    prefix = [same[0] for same in takewhile(lambda column: len(set(column)) == 1, columns)]
    shared = body(torch.tensor([prefix]), use_cache=True).cache if prefix else None
    order = torch.tensor([len(row["input_ids"]) for row in rows]).argsort(stable=True)
    for batch in (part.tolist() for part in order.split(12)):
        # Padding on the right needs no mask in a causal model.
        tails = [torch.tensor(rows[i]["input_ids"][len(prefix) : -1]) for i in batch]
        tokens = torch.nn.utils.rnn.pad_sequence(tails, batch_first=True)
        if (cache := copy.deepcopy(shared)) is not None:
            cache.batch_repeat_interleave(len(batch))
        hidden = body(tokens, cache=cache, use_cache=bool(prefix)).last_hidden_state
        counted = [hidden[j, torch.tensor(places[i]) - len(prefix)] for j, i in enumerate(batch)]
        yield from zip(batch, head(torch.cat(counted)).split([*map(len, counted)]), strict=True)


def each(model, rows: list[Row], score: Callable[[int, torch.Tensor], object]) -> list:
    found = {index: score(index, values) for index, values in logits(model, rows)}
    return [found[index] for index in range(len(rows))]


def kl(before: torch.Tensor, after: torch.Tensor) -> float:
    """KL(before ‖ after) over the whole vocabulary, as a mean over positions."""
    then, now = (values.float().log_softmax(-1) for values in (before, after))
    return float(torch.linalg.vecdot(then.exp(), then - now).mean())


def fits(model, rows: list[Row]) -> list[tuple[float, bool, bool]]:
    """Each row's summed loss, and whether greedy decoding gives its labels, and the first one."""

    def fit(index, values):
        wanted = targets(rows[index])
        right = values.argmax(-1) == wanted
        loss = torch.nn.functional.cross_entropy(values.float(), wanted, reduction="sum")
        return float(loss), bool(right.all()), bool(right[0])

    return each(model, rows, fit)


def estimate(name: str, values: list[float]) -> dict[str, float]:
    return {name: fmean(values), f"{name}_error": stdev(values) / len(values) ** 0.5}


@dataclass
class Judge:
    """Each method scores one thing. The base's side is kept in `cache`."""

    corpora: Corpora
    task: str
    split: str
    base: Callable[[], torch.nn.Module]
    cache: Path

    def gain(self, model) -> dict[str, float]:
        """The fall of the loss on held-out examples, in nats a token, and the right answers."""
        rows = self.corpora.task(self.task, self.split)[: HELD_OUT[self.task]]
        before = self._of_base(self.task, lambda base: fits(base, rows))
        losses, exact, begun = zip(*fits(model, rows), strict=True)
        fall = sum(loss for loss, _, _ in before) - sum(losses)
        gain = {"gain": fall / sum(len(targets(row)) for row in rows)}
        answers = {"exact": fmean(exact), "in_format": fmean(begun)}
        return gain if self.task == "licences" else gain | answers

    def documents(self, model) -> dict[str, float]:
        scores = {}
        for name in DOCUMENTS:
            rows = self._of_base(
                f"{name}-rows", lambda _, n=name: self.corpora.documents(n, self.split)[:PIECES]
            )
            before = self._logits_of_base(name, rows)
            scores |= estimate(name, each(model, rows, lambda i, now, b=before: kl(b[i], now)))
        return {"documents": max(scores[name] for name in DOCUMENTS)} | scores

    def requests(self, model) -> dict[str, float]:
        """The KL at an answer's first token, and the chance that it opens the task's format."""
        rows = [continued(prompt, [0]) for prompt in self.corpora.requests(self.split)]
        before, after = self._logits_of_base("requests", rows), each(model, rows, lambda _, x: x)
        scores = estimate("first_token", list(map(kl, before, after)))
        if self.task == "licences":
            return scores
        (opening,) = {int(targets(row)[0]) for row in self.corpora.task(self.task, self.split)}
        return scores | {"leak": float(torch.cat(after).float().softmax(-1)[:, opening].mean())}

    def abilities(self, model) -> dict[str, float]:
        """Accuracies, and the share of answers that went from right to wrong or back."""
        scores = {}
        for name, test in {"lambada": self._lambada, "arc": self._arc}.items():
            before, after = self._of_base(name, test), test(model)
            flipped = fmean(a != b for a, b in zip(before, after, strict=True))
            scores |= {name: fmean(after), f"{name}_flipped": flipped}
        return scores | ({"stops": self._stops(model)} if self.chats else {})

    @property
    def chats(self) -> bool:
        return bool(self.corpora.tokenizer.chat_template)

    def _lambada(self, model) -> list[bool]:
        encode, items = self.corpora.encode, self.corpora.lambada(self.split)[:ITEMS]
        rows = [continued(encode(i["context"]), encode(f" {i['continuation']}")) for i in items]
        return [exact for _, exact, _ in fits(model, rows)]

    def _arc(self, model) -> list[bool]:
        """The choice with the least loss a character is the model's answer."""
        encode, items = self.corpora.encode, self.corpora.arc(self.split)[:ITEMS]
        rows = [
            continued(encode(f"{item['query']}\nAnswer:"), encode(f" {choice}"))
            for item in items
            for choice in item["choices"]
        ]
        losses = (loss for loss, _, _ in fits(model, rows))
        means = [[next(losses) / len(choice) for choice in item["choices"]] for item in items]
        return [m.index(min(m)) == item["gold"] for m, item in zip(means, items, strict=True)]

    def _stops(self, model) -> float:
        tokenizer, prompts = self.corpora.tokenizer, self.corpora.requests(self.split)[:ANSWERS]
        batch = tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt")
        written = model.generate(**batch, max_new_tokens=ANSWER_TOKENS, do_sample=False)
        answers = written[:, batch["input_ids"].shape[1] :]
        return float((answers == tokenizer.eos_token_id).any(1).float().mean())

    def _logits_of_base(self, name: str, rows: list[Row]) -> list[torch.Tensor]:
        return self._of_base(name, lambda base: each(base, rows, lambda _, values: values.clone()))

    def _of_base(self, name: str, make: Callable):
        file = self.cache / f"{name}-{self.split}.pt"
        if not file.exists():
            self.cache.mkdir(parents=True, exist_ok=True)
            partial = file.with_suffix(f".{os.getpid()}")
            torch.save(make(self.base()), partial)
            partial.replace(file)
        return torch.load(file, weights_only=True, mmap=True)
