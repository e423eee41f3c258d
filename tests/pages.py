"""Running the Python blocks of a page of the docs."""

import re
from pathlib import Path

ROOT = Path(__file__).parent.parent


def run_page(page, names, which=slice(None)):
    blocks = re.findall(
        r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL
    )
    assert blocks
    for block in blocks[which]:
        exec(compile(block, page, "exec"), names)
    return names
