"""`limpet compare`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from limpet.cli import model_options as options
from limpet.cli.job import log, running


def compare(
    tuned: options.Tuned,
    out: Annotated[
        Path | None, Option(metavar="DIR", help="A folder for report.html, which quotes examples.")
    ] = None,
    base: options.Base = None,
    max_drift: Annotated[
        float | None,
        Option(parser=options.positive, metavar="NATS", help="Exit with 1 if a kind is over it."),
    ] = None,
    keep: options.Kept = None,
    max_length: options.MaxLength = options.MAX_LENGTH,
    load_in_4bit: options.FourBit = False,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    dtype: options.Dtype = options.Precision.auto,
    as_json: options.AsJson = False,
) -> None:
    """Show what a fine-tuned model forgot, kind by kind."""
    files = options.kept_files(keep)
    with running("compare", out, inputs=[tuned, base], as_json=as_json) as job:
        import limpet
        from limpet.cli import examples, models

        place = models.placement(device, dtype, load_in_4bit)
        source = models.find(tuned, base)
        source.require_base()
        kept = examples.kept(files, source.tokenizer, source.max_length(max_length), seed)
        model = models.load(source, place)
        reference = models.load_base(source, model, place)
        kinds = models.kinds_of_base(model, reference, source.tokenizer, kept, seed)
        job.report = limpet.compare(reference, model, kinds, max_drift=max_drift)
        if out is not None and job.is_main:
            for name in ("report.html", "report.json"):
                job.report.save(job.output.files / name)
            log.info("The page is %s", out / "report.html")
