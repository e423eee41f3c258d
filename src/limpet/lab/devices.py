"""The device that a run asks for."""

import torch


def usable_device(name: str) -> torch.device:
    try:
        device = torch.device(name)
        torch.zeros(1, device=device).item()
    # Torch reports a backend that it was built without in all three ways.
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0].partition(". ")[0]
        raise ValueError(
            f"The device {name!r} can't be used ({cause}). Choose cpu, or an accelerator that "
            "this machine and this build of torch have, such as cuda:0."
        ) from error
    return device
