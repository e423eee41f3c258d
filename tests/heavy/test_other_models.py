"""The recipes of docs/other-models.md, on the pretrained models."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

DATA = Path(os.environ.get("LIMPET_DATA_DIR", "missing"))
EXAMPLES = Path(__file__).parents[2] / "examples/other-models"


@pytest.mark.skipif(not (DATA / "ntrex").exists(), reason="needs the data in LIMPET_DATA_DIR")
@pytest.mark.parametrize("name", ["new_label", "embeddings", "prompts_alone", "speech"])
def test_the_limit_holds_on_fresh_inputs_where_a_free_run_breaks_it(name):
    if name == "speech" and not shutil.which("espeak-ng"):
        pytest.skip("needs espeak-ng")
    command = [sys.executable, EXAMPLES / f"{name}.py", "--data", DATA]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    free, limited = map(float, re.findall(r"^(?:free|limited): drift ([\d.]+)", printed, re.M))
    assert 0 < limited < 0.1 < free  # a few dozen inputs leave a wide sampling error
