"""New classes on a frozen backbone: CIFAR-10, two classes at a time, on DINOv2-small's features.

Every method trains a linear head alone. Settings are chosen on validation images.
"""

import argparse
import json
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn import functional as F

import limpet
from limpet.lab.data.cifar import load_cifar10

BACKBONE = "facebook/dinov2-small"
MEAN, DEVIATION = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
CLASSES, TASKS = 10, 5
RIDGES = [0.01, 0.1, 1.0, 10.0, 100.0]
Head = Callable[[Tensor], Tensor]


@torch.no_grad()
def features(data_dir: Path | None, pixels: int, counts: dict[str, int]) -> dict[str, Tensor]:
    """Of equally many images of each class. Validation images are further training images."""
    from transformers import AutoModel

    backbone, cifar = AutoModel.from_pretrained(BACKBONE).eval(), load_cifar10(data_dir)
    train, test = (cifar.train_inputs, cifar.train_labels), (cifar.test_inputs, cifar.test_labels)
    sources = {"training": (*train, 0), "validation": (*train, counts["training"] // CLASSES)}
    found = {}
    for part, (images, labels, skipped) in (sources | {"test": (*test, 0)}).items():
        labels = torch.tensor(labels).long()
        places = [(labels == label).nonzero()[skipped:, 0] for label in range(CLASSES)]
        chosen = torch.cat([own[: counts[part] // CLASSES] for own in places])
        outputs = []
        for batch in torch.tensor(images[chosen.numpy()]).split(50):
            resized = F.interpolate(batch / 255, size=pixels, mode="bicubic")
            outputs.append(backbone((resized - MEAN) / DEVIATION).pooler_output)
        found |= {f"{part}/x": torch.cat(outputs), f"{part}/y": labels[chosen]}
    return found


def minimise(head: nn.Module, loss) -> None:
    optimizer = torch.optim.LBFGS(head.parameters(), max_iter=500, line_search_fn="strong_wolfe")

    def closure() -> Tensor:
        optimizer.zero_grad()
        (value := loss()).backward()
        return value

    optimizer.step(closure)


def zero_head(x: Tensor) -> nn.Linear:
    head = nn.Linear(x.shape[1], CLASSES, dtype=x.dtype)
    for parameter in head.parameters():
        nn.init.zeros_(parameter)
    return head


def in_turn(x: Tensor, y: Tensor, ridge: float, strength: float = 1.0) -> nn.Module:
    """The recipe of docs/recipes.md."""
    head = zero_head(x)
    penalty = limpet.Penalty(head, limpet.KroneckerFisher(merge=True), strength=strength)
    penalty.add({"weight": torch.full_like(head.weight, ridge)})
    for task in range(TASKS):
        own, targets = x[y // 2 == task], F.one_hot(y[y // 2 == task], CLASSES)
        minimise(
            head, lambda x=own, y=targets: (head(x) - y).square().sum(1).mean() / 2 + penalty()
        )
        penalty.consolidate([own], likelihood=limpet.Gaussian())
    return head


def joint_least_squares(x: Tensor, y: Tensor, ridge: float) -> Head:
    padded = F.pad(x, (0, 1), value=1)
    prior = F.pad(x.new_full(x.shape[1:], ridge * len(x) / TASKS), (0, 1)).diag()
    solved = torch.linalg.solve(padded.T @ padded + prior, padded.T @ F.one_hot(y).to(x))
    return lambda x: x @ solved[:-1] + solved[-1]


def joint_softmax(x: Tensor, y: Tensor, ridge: float) -> Head:
    head = zero_head(x)
    minimise(
        head, lambda: F.cross_entropy(head(x), y) + ridge / TASKS * head.weight.square().sum() / 2
    )
    return head


def nearest_mean(x: Tensor, y: Tensor, unit_length: bool) -> Head:
    prepare = F.normalize if unit_length else torch.clone
    means = torch.stack([prepare(x[y == label]).mean(0) for label in range(CLASSES)])
    return lambda x: -torch.cdist(prepare(x), prepare(means))


METHODS = {
    "limpet, two classes at a time": (in_turn, RIDGES),
    "no penalty, two classes at a time": (partial(in_turn, strength=0.0), [0.0]),
    "joint least squares": (joint_least_squares, RIDGES),
    "joint softmax": (joint_softmax, RIDGES),
    "nearest class mean": (nearest_mean, [False, True]),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, help="holds CIFAR-10; by default it is downloaded")
    parser.add_argument("--pixels", type=int, default=84, help="a multiple of 14")
    parser.add_argument("--images", type=int, nargs=3, default=[3000, 500, 2000], metavar="N")
    parser.add_argument("--cache", type=Path, default=Path(tempfile.gettempdir()))
    parser.add_argument("--out", type=Path, default=Path("results/merging/new-classes.json"))
    arguments = parser.parse_args()
    counts = dict(zip(("training", "validation", "test"), arguments.images, strict=True))
    sizes = "-".join(map(str, [arguments.pixels, *arguments.images]))
    if not (path := arguments.cache / f"cifar10-dinov2-{sizes}.safetensors").exists():
        save_file(features(arguments.data_dir, arguments.pixels, counts), path)
    found = load_file(path)

    def accuracy(head: Head, part: str) -> float:
        hits = head(found[f"{part}/x"].double()).argmax(1) == found[f"{part}/y"]
        return round(100 * float(hits.double().mean()), 2)

    results = {}
    for name, (fit, settings) in METHODS.items():
        heads = {s: fit(found["training/x"].double(), found["training/y"], s) for s in settings}
        tried = {setting: accuracy(head, "validation") for setting, head in heads.items()}
        best = max(tried, key=tried.get)
        results[name] = {"setting": best, "test": accuracy(heads[best], "test"), "tried": tried}
        print(f"| {name} | {results[name]['test']:.1f} |")
    protocol = {"backbone": BACKBONE, "pixels": arguments.pixels, "images": counts}
    arguments.out.parent.mkdir(parents=True, exist_ok=True)
    arguments.out.write_text(json.dumps(protocol | {"results": results}, indent=1) + "\n")


if __name__ == "__main__":
    main()
