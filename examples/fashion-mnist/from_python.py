"""Your own data and model from Python, after make_npz.py."""

from pathlib import Path

from fashion_models import small_cnn

from limpet.lab import OwnData, resolve, run

data = OwnData(Path(__file__).with_name("fashion.npz"), classes_per_task=2)
for method in ("none", "ewc-exact"):
    settings = resolve(data, method, model=small_cnn, strength=100, epochs=1, max_examples=1000)
    print(f"{method}: {run(settings, data=data)['final_accuracy']:.1f}%")
