"""The new tasks, the texts that judge a run, and general data, as rows of tokens.

No row is in two of: the training data, the general data, the validation split, the test split.
"""

import json
import random
import sysconfig
from dataclasses import dataclass
from pathlib import Path

TASKS = ("licences", "tickets", "wikisql", "calls")
DOCUMENTS = ("news", "novels", "python", "german", "wikitext")
# Legal English, from Debian's package base-files.
LICENCES = {
    "train": ["GPL-3", "Apache-2.0", "MPL-2.0", "GFDL-1.3", "Artistic"],
    "validation": ["MPL-1.1"],
    "test": ["LGPL-2.1", "CC0-1.0"],
}
FILES = {"train": "train", "validation": "valid", "test": "test"}
Row = dict[str, list[int]]


def shuffled(items, seed: int = 0) -> list:
    items = list(items)
    random.Random(seed).shuffle(items)
    return items


def half(items, split: str):
    middle = len(items) // 2
    return {"validation": items[:middle], "test": items[middle:]}[split]


@dataclass
class Corpora:
    folder: Path
    tokenizer: object
    tokens: int = 64
    """In a piece of raw text."""

    def task(self, name: str, split: str) -> list[Row]:
        if name == "licences":
            files = [Path("/usr/share/common-licenses", n) for n in LICENCES[split]]
            return self._pieces([file.read_text("utf-8") for file in files])
        return [self.chat(*pair) for pair in self.pairs(name, split)]

    def pairs(self, name: str, split: str) -> list[tuple[str, str]]:
        """A chat task's requests and answers."""
        return getattr(self, f"_{name}")(split)

    def documents(self, name: str, split: str) -> list[Row]:
        if name == "python":
            files = shuffled(sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")))
            texts = [file.read_text("utf-8")[:10_000] for file in half(files, split)[:40]]
        elif name == "novels":
            texts = [row["context"] for row in self.lambada(split)[-200:]]
        elif name == "wikitext":
            texts = [self._text(f"wikitext-2/{FILES[split]}.txt")[:400_000]]
        else:
            file = {"news": "src.eng", "german": "ref.deu"}[name]
            lines = self._text(f"ntrex/newstest2019-{file}.txt").splitlines()
            texts = [" ".join(half(lines, split))]
        return self._pieces(texts)

    def requests(self, split: str) -> list[list[int]]:
        """100 requests that people wrote, in the chat template, up to where the answer begins."""
        judged = shuffled(self._instructions()[:200])
        return [self.prompt(request) for request, _ in half(judged, split)]

    def general(self, chats: bool) -> list[Row]:
        """What people mix in: Wikipedia, or everyday chats that are cut at 96 tokens."""
        if not chats:
            return self._pieces([self._text("wikitext-2/valid.txt")[500_000:700_000]])
        rows = [self.chat(*pair) for pair in self._instructions()[200:]]
        rows = [{name: values[:96] for name, values in row.items()} for row in rows]
        return shuffled(row for row in rows if row["labels"][-1] != -100)

    def lambada(self, split: str) -> list[dict]:
        return shuffled(half(self._rows("lambada/lambada_openai.jsonl"), split))

    def arc(self, split: str) -> list[dict]:
        return shuffled(half(self._rows("arc-easy/arc_easy.jsonl"), split))

    def encode(self, text: str) -> list[int]:
        return self.tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]

    def prompt(self, request: str) -> list[int]:
        chat = [{"role": "user", "content": request}]
        options = {"tokenize": False, "add_generation_prompt": True}
        return self.encode(self.tokenizer.apply_chat_template(chat, **options))

    def chat(self, request: str, answer: str) -> Row:
        prompt, tokens = self.prompt(request), [*self.encode(answer), self.tokenizer.eos_token_id]
        return {"input_ids": prompt + tokens, "labels": [-100] * len(prompt) + tokens}

    def _tickets(self, split: str) -> list[tuple[str, str]]:
        rows = self._rows(f"tickets/{FILES[split]}.jsonl")
        return [(row["prompt"][0]["content"], row["completion"][0]["content"]) for row in rows]

    def _wikisql(self, split: str) -> list[tuple[str, str]]:
        rows = shuffled(self._rows(f"wikisql/{FILES[split]}.jsonl"))
        return [tuple(row["text"].split("\nA: ", 1)) for row in rows if len(row["text"]) < 320]

    def _calls(self, split: str) -> list[tuple[str, str]]:
        """Function calls without a list of tools, so that the requests look like any other."""
        questions = self._rows("bfcl-simple/BFCL_v4_simple_python.json")
        answers = self._rows("bfcl-simple/answers_BFCL_v4_simple_python.json")
        pairs = []
        for question, answer in shuffled(zip(questions, answers, strict=True)):
            ((name, accepted),) = answer["ground_truth"][0].items()
            arguments = {key: each[0] for key, each in accepted.items() if each and each[0] != ""}
            call = json.dumps({"name": name, "arguments": arguments})
            pairs.append((question["question"][0][-1]["content"], call))
        return pairs[:280] if split == "train" else half(pairs[280:], split)

    def _instructions(self) -> list[tuple[str, str]]:
        """Requests with their answers, the shortest request first."""
        files = ("seed_tasks", "user_oriented_instructions")
        rows = [row for file in files for row in self._rows(f"self-instruct/{file}.jsonl")]
        cases = [(row["instruction"], row["instances"][0]) for row in rows]
        pairs = [(f"{text}\n{case['input']}".strip(), case["output"]) for text, case in cases]
        return sorted(pairs, key=lambda pair: len(pair[0]))

    def _pieces(self, texts: list[str]) -> list[Row]:
        pieces = [
            tokens[start : start + self.tokens]
            for tokens in map(self.encode, texts)
            for start in range(0, len(tokens) - self.tokens + 1, self.tokens)
        ]
        return [{"input_ids": piece, "labels": piece} for piece in shuffled(pieces)]

    def _text(self, name: str) -> str:
        return (self.folder / name).read_text("utf-8")

    def _rows(self, name: str) -> list[dict]:
        return [json.loads(line) for line in self._text(name).split("\n") if line.strip()]
