"""What a diagonal penalty adds to a step of fine-tuning distilgpt2, and to its peak memory."""

from functools import partial

import torch
from memory import fresh_processes, peak_bytes
from peft import LoraConfig, get_peft_model
from timing import parse, ratios
from transformers import AutoModelForCausalLM

import limpet
from limpet.integrations.peft import lora_adapters


class FineTuning:
    """As in examples/language-model: batches of 4 × 64 tokens, clipping and fused AdamW."""

    def __init__(self, case: str, device: torch.device) -> None:
        model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
        if case == "lora":
            model = get_peft_model(model, LoraConfig(r=8, target_modules="all-linear"))
        self.model = model.to(device).train()
        self.tokens = torch.randint(50_000, (4, 64)).to(device)
        self.trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.optimizer = torch.optim.AdamW(self.trained, 1e-7, fused=True)
        adapters = lora_adapters if case == "lora" else None
        fisher = limpet.DiagonalFisher("sample")
        self.penalty = limpet.Penalty(model, fisher, strength=30.0, adapters=adapters)

    def consolidate(self) -> None:
        self.penalty.consolidate([{"input_ids": self.tokens}] * 2)

    def step(self, penalised: bool) -> None:
        self.model(input_ids=self.tokens, labels=self.tokens).loss.backward()
        if penalised:
            self.penalty.backward()
        torch.nn.utils.clip_grad_norm_(self.trained, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()


def peak_of_a_run(case: str, penalised: bool, device: torch.device) -> int:
    """Of a fresh process, or of its GPU, over consolidating and three steps."""
    run = FineTuning(case, device)
    if penalised:
        run.consolidate()
    for _ in range(3):
        run.step(penalised)
    return peak_bytes(device)


if __name__ == "__main__":
    arguments = parse(__doc__, ["full", "lora"])
    # Before this process grows, since a child's peak starts from its parent's.
    with fresh_processes() as pool:
        for case in arguments.only:
            plain, held = (
                pool.submit(peak_of_a_run, case, penalised, arguments.device).result() / 2**20
                for penalised in (False, True)
            )
            print(f"{case}: a peak of {held:,.0f} MiB, against {plain:,.0f} without the penalty")
    for case in arguments.only:
        run = FineTuning(case, arguments.device)
        run.consolidate()
        work = {"step": partial(run.step, True)}
        ratio = ratios(partial(run.step, False), work, arguments.rounds)["step"]
        size = run.penalty.state_bytes / 2**20
        print(f"{case}: a step takes {ratio:.2f} plain steps; the penalty holds {size:,.0f} MiB")
