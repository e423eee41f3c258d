"""The rules of the layout that import-linter cannot express."""

import ast
import re
from collections import defaultdict
from pathlib import Path

import torch

import limpet

ROOT = Path(limpet.__file__).parent
FILES = {file.relative_to(ROOT): ast.parse(file.read_text("utf-8")) for file in ROOT.rglob("*.py")}
TORCH_NAMES = {*dir(torch.Tensor), *dir(torch.nn.Module())}
DISTRIBUTED = re.compile(
    r"^(torch\.distributed|deepspeed)\b|\b(DTensor|DistributedDataParallel|DeepSpeedEngine"
    r"|_local_tensor|to_local|device_mesh|_hp_mapping|ds_id|_fsdp\w+)$"
)


def names_in(tree):
    """Each imported or dotted name with its line, and strings that hold only such a name."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from ((node.lineno, prefix + alias.name) for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield node.lineno, f"{getattr(node.value, 'id', '')}.{node.attr}"
        elif isinstance(node, ast.Constant) and re.fullmatch(r"[\w.]+", str(node.value)):
            yield node.lineno, str(node.value)


def test_only_distributed_uses_collectives_fsdp_and_deepspeed():
    found = {
        f"{file}:{line} {name}"
        for file, tree in FILES.items()
        for line, name in names_in(tree)
        if DISTRIBUTED.search(name)
    }
    assert any(each.startswith("distributed") for each in found)
    outside = sorted(each for each in found if not each.startswith("distributed"))
    assert not outside, "\n".join(outside)


def test_no_package_reads_anothers_underscore_names():
    """A name belongs to the packages that define or assign it."""
    owners, reads = defaultdict(set), []
    for file, tree in FILES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                owners[node.name].add(file.parts[0])
            elif isinstance(getattr(node, "ctx", None), ast.Store):
                owners[getattr(node, "attr", None) or getattr(node, "id", "")].add(file.parts[0])
            elif isinstance(node, ast.Attribute):
                reads.append((file, node.lineno, node.attr))
            elif isinstance(node, ast.ImportFrom):
                reads += [(file, node.lineno, alias.name) for alias in node.names]
    foreign = [
        f"{file}:{line} {name}"
        for file, line, name in reads
        if re.match(r"_[^_]", name) and name not in TORCH_NAMES
        if owners[name] and file.parts[0] not in owners[name]
    ]
    assert not foreign, "\n".join(foreign)
