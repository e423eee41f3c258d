"""Writing a model with its reports and its model card, none of which quotes an example."""

from pathlib import Path
from typing import Any

from huggingface_hub import ModelCardData

from limpet import Report, __version__


def save(folder: Path, model: Any, tokenizer: Any, report: Report, *, base: str, verb: str) -> None:
    """`verb` tells the card what was done, as "Fine-tuned" does."""
    model.save_pretrained(folder)
    describe(folder, tokenizer, report, base=base, verb=verb)


def describe(folder: Path, tokenizer: Any, report: Report, *, base: str, verb: str) -> None:
    """All but the weights, which are in `folder` already."""
    tokenizer.save_pretrained(folder)
    for name in ("report.html", "report.json"):
        report.save(folder / name, examples=False)
    is_adapter = (folder / "adapter_config.json").exists()
    metadata = ModelCardData(
        base_model=None if Path(base).is_absolute() else base,  # the Hub refuses a path here
        library_name="peft" if is_adapter else "transformers",
        pipeline_tag="text-generation",
        tags=["limpet"],
    )
    rows = [
        f"| {_as_text(name)} | {kind.drift:.4f} ± {kind.error:.4f} | {kind.limit:g} |"
        for name, kind in report.kinds.items()
    ]
    lines = [
        f"---\n{metadata.to_yaml()}\n---\n",
        f"# {verb} with limpet {__version__}\n",
        f"Base model: {_as_text(base)}\n",
        "Drift is the mean KL divergence from the reference model's predictions, in nats a token, "
        "with its standard error. `report.html` has the details.\n",
        "| Kind of input | Drift | Limit |\n|---|---|---|",
        *rows,
        *(f"\n{_as_text(note)}" for note in report.notes),
    ]
    (folder / "README.md").write_text("\n".join(lines) + "\n", encoding="utf-8")


def _as_text(text: str) -> str:
    """Neither Markdown nor HTML."""
    return text.translate({ord(c): f"&#{ord(c)};" for c in "\\`*[]<>&|\n"})
