"""The benchmarks, each with its published protocol."""

from limpet.lab.benchmarks.base import Benchmark

# van de Ven 2025, "On the Computation of the Fisher Information in Continual Learning".
_SPLIT = {"tasks": 5, "steps": 2000, "restart_optimizer": False}
# "Overcoming Catastrophic Forgetting via Hessian-free Curvature Estimates", 2019. Its "momentum of
# 0.5" is read as the decay of the direction's own average, beside a default Adam that goes on.
_ONE_HEAD = {"epochs": 10, "hidden": (100, 100), "restart_optimizer": False, "batch_size": 64}


def _incremental_cifar(classes: int, tasks: int) -> Benchmark:
    return Benchmark(
        summary=f"CIFAR-{classes} in {tasks} tasks of {classes // tasks} classes, one head",
        dataset=f"cifar{classes}",
        network="resnet",
        scenario="class-incremental",
        classes_per_task=classes // tasks,
        shuffle_classes=True,
        protocol={
            "tasks": tasks,
            "epochs": 5,
            "hidden": (20, 40, 80, 160),
            "batch_size": 128,
            "curvature_batch_size": 128,
            "score_unseen": False,
        },
        backbone_rate=1e-4,
        fisher_strength=1e3,
    )


BENCHMARKS = {
    "split-mnist": Benchmark(
        summary="Five pairs of digits, one head a task",
        dataset="mnist",
        scenario="task-incremental",
        classes_per_task=2,
        shuffle_classes=True,
        protocol={**_SPLIT, "hidden": (400, 400), "batch_size": 128},
        ewc_anchors="latest",
        fisher_strength=1e6,
    ),
    "split-cifar10": Benchmark(
        summary="Five pairs of CIFAR-10 classes, one head a task, reduced ResNet-18",
        dataset="cifar10",
        network="resnet",
        scenario="task-incremental",
        classes_per_task=2,
        shuffle_classes=True,
        protocol={
            **_SPLIT,
            "hidden": (20, 40, 80, 160),
            "batch_size": 256,
            "curvature_batch_size": 256,
            "score_unseen": False,
        },
        ewc_anchors="latest",
        fisher_strength=1e3,
    ),
    "permuted-mnist": Benchmark(
        summary="Fifty permutations of MNIST's pixels, one head",
        dataset="mnist",
        scenario="domain-incremental",
        protocol={
            **_ONE_HEAD,
            "tasks": 50,
            "train_classes": "all",
            # Scoring all 2,500 cells in full would cost as much as three epochs a task.
            "interim_examples": 1000,
            "score_unseen": False,
        },
        ewc_anchors="each",
        direction_decay=0.5,
        fisher_strength=3.0,
    ),
    "disjoint-mnist": Benchmark(
        summary="Digits 0-4, then 5-9, one head",
        dataset="mnist",
        scenario="class-incremental",
        classes_per_task=5,
        protocol={**_ONE_HEAD, "tasks": 2, "batch_size": 250},
        ewc_anchors="each",
        direction_decay=0.5,
        fisher_strength=100.0,
    ),
    "single-head-mnist": Benchmark(
        summary="Five pairs of digits, one head",
        dataset="mnist",
        scenario="class-incremental",
        classes_per_task=2,
        protocol={**_ONE_HEAD, "tasks": 5},
        ewc_anchors="each",
        direction_decay=0.5,
        fisher_strength=100.0,
    ),
    "incremental-cifar10": _incremental_cifar(10, tasks=5),
    "incremental-cifar100": _incremental_cifar(100, tasks=10),
    "permuted-digits": Benchmark(
        summary="Ten permutations of scikit-learn's 8×8 digits, one head; needs no download",
        dataset="digits",
        scenario="domain-incremental",
        protocol={
            "tasks": 10,
            "epochs": 10,
            "hidden": (100, 100),
            "batch_size": 64,
            "rate": 0.003,
            "train_classes": "all",
        },
        ewc_anchors="latest",
        fisher_strength=10.0,
    ),
}
