"""`limpet finetune`."""

from typing import Annotated

from typer import Argument, BadParameter, Option

from limpet.cli import model_options as options
from limpet.cli.job import running


def finetune(
    model: Annotated[str, Argument(help="A whole model, or an adapter that was tuned before.")],
    data: options.Data,
    out: options.Out,
    max_drift: options.MaxDrift = options.MAX_DRIFT,
    keep: options.Kept = None,
    steps: Annotated[
        int | None, Option(min=1, metavar="N", help="Optimizer steps, in place of --epochs.")
    ] = None,
    epochs: Annotated[
        float | None,
        Option(
            parser=options.positive,
            metavar="N",
            help="Passes over the data. By default 1, or up to 5 to reach 60 steps.",
        ),
    ] = None,
    learning_rate: Annotated[
        float | None,
        Option(
            parser=options.positive,
            metavar="X",
            help="By default 1e-3, less for a wide model, and a tenth of that with --full.",
        ),
    ] = None,
    batch_size: Annotated[
        int, Option(min=1, metavar="N", help="Examples that each process reads in a step.")
    ] = 4,
    max_length: options.MaxLength = options.MAX_LENGTH,
    lora_rank: Annotated[int | None, Option(min=1, metavar="N", help="8 unless given.")] = None,
    full: Annotated[bool, Option("--full", help="Train all weights, with no adapter.")] = False,
    load_in_4bit: options.FourBit = False,
    resume: Annotated[bool, Option("--resume", help="Go on with the run in --out.")] = False,
    seed: options.Seed = 0,
    device: options.Device = "auto",
    dtype: options.Dtype = options.Precision.auto,
    as_json: options.AsJson = False,
) -> None:
    """Fine-tune a language model under a limit on what it forgets."""
    if steps and epochs:
        raise BadParameter("give --steps or --epochs, not both.")
    if full and (lora_rank or load_in_4bit):
        raise BadParameter("--full trains all weights: it takes no --lora-rank or --load-in-4bit.")
    files = options.kept_files(keep)
    with running("finetune", out, inputs=[model], as_json=as_json, resume=resume) as job:
        from limpet.cli import examples

        sample = examples.Sample(data, steps and steps * batch_size * job.processes, seed)

        from limpet.cli import models, training

        settings = training.Settings(
            max_drift, steps, epochs, learning_rate, batch_size, max_length, lora_rank, full, seed
        )
        place = models.placement(device, dtype, load_in_4bit)
        training.fine_tune(job, models.find(model), place, sample, files, settings)
