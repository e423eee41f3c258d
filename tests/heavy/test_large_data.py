"""Own data that is far larger than the memory that a run takes."""

import subprocess
import sys

SCRIPT = """
import torch
from limpet.lab import OwnData, resolve, run

class Large(torch.utils.data.Dataset):
    def __len__(self):
        return 8000

    def __getitem__(self, number):
        image = torch.zeros(3, 224, 224, dtype=torch.uint8)
        image[number % 2] = 255
        return image, number % 4

def pooled(outputs):
    nn = torch.nn
    return nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, outputs))

data = OwnData(Large(), classes_per_task=2)
record = run(resolve(data, "ewc-exact", model=pooled, epochs=1, rate=0.1, strength=1), data=data)
peak = open("/proc/self/status").read().split("VmHWM:")[1].split()[0]  # getrusage has the parent's
print(record["final_accuracy"], int(peak) / 2**20)
"""


def test_a_dataset_of_four_and_a_half_gibibytes_is_learned_in_one():
    done = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, check=True)
    accuracy, peak = map(float, done.stdout.split())
    print(f"Peak memory: {peak:.2f} GiB")
    assert accuracy == 100
    assert peak < 1
