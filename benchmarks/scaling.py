"""Peak memory and time of the exact Fisher at ten times the examples, and the classes."""

import torch
from memory import fresh_processes, peak_bytes
from timing import dense_workload, parse, resnet_workload, seconds

import limpet

# The workload, the size of a batch, and the number of batches at the base.
CASES = {"dense": (dense_workload, 2048, 6), "resnet": (resnet_workload, 64, 1)}


def measure(case: str, classes: int, repeats: int, device: torch.device) -> tuple[float, float]:
    """The peak bytes of a fresh process (of the GPU, if there is one), and the seconds."""
    torch.set_flush_denormal(True)
    workload, size, batches = CASES[case]
    model, batch = workload(classes, size, device)
    limpet.importance(model, [batch[0][:4]])
    time = seconds(lambda: limpet.importance(model, [batch] * (batches * repeats)))
    return peak_bytes(device), time


if __name__ == "__main__":
    arguments = parse(__doc__, CASES)
    with fresh_processes() as pool:
        for case in arguments.only:
            base, examples, classes = (
                pool.submit(measure, case, *sizes, arguments.device).result()
                for sizes in ((2, 1), (2, 10), (20, 1))
            )
            print(f"\n{case}, 2 classes: a peak of {base[0] / 2**20:.0f} MiB")
            for name, (peak, time) in (("examples", examples), ("classes", classes)):
                print(
                    f"  10 × the {name}: memory × {peak / base[0]:.2f}, time × {time / base[1]:.1f}"
                )
