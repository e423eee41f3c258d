"""The report's page in a real browser."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

from limpet.drift import Example, KindReport, Report
from limpet.drift.report import Token

BROWSER = shutil.which("chromium") or shutil.which("google-chrome")
MARKUP = '</style><img src="x"><script>document.title = "run"</script>$rows &amp;'
INSPECT = """<script>onload = () => document.body.textContent = JSON.stringify(
  [...document.querySelectorAll("iframe")].map(({contentDocument: page, contentWindow: view}) => {
    const token = page.querySelector(".token"), tip = token.querySelector(".tip");
    const hidden = tip.offsetWidth == 0;
    token.focus();
    const box = tip.getBoundingClientRect();
    const [left, right] = page.querySelector(".answers").children;
    return {
      elements: page.querySelectorAll("script, img, link, [src], [href]").length,
      overflows: page.documentElement.scrollWidth > view.innerWidth,
      tip: hidden && box.width > 0 && box.left >= 0 && box.right <= view.innerWidth,
      beside: left.offsetTop == right.offsetTop,
      texts: [page.querySelector("tbody th"), page.querySelector("li"), left.lastChild]
        .map(each => each.textContent),
    };
  }))</script>"""


@pytest.mark.skipif(BROWSER is None, reason="Chromium is not installed")
def test_it_fits_wide_and_narrow_screens_and_text_stays_text(tmp_path):
    tokens = [Token(MARKUP)] * 70 + [Token("x" * 300, 2.0, [(MARKUP, 0.5)], [("{", 0.9)])]
    worst = [Example(0, 2.0, tokens, answers={"base": MARKUP, "tuned": "y" * 300})]
    kind = KindReport(2.0, 0.1, 0.05, 0.5, 1.0, 100, worst, tail={"p99": 9.0})
    Report({MARKUP: kind}, [MARKUP]).save(tmp_path / "report.html")
    page = html.escape((tmp_path / "report.html").read_text("utf-8"))
    frames = "".join(
        f'<iframe width="{n}" height="600" srcdoc="{page}"></iframe>' for n in (1200, 340)
    )
    (tmp_path / "frames.html").write_text(frames + INSPECT, "utf-8")
    flags = ["headless", "disable-gpu", "disable-quic", "no-first-run", "disable-sync", "dump-dom"]
    flags += ["disable-background-networking", "disable-component-update"]
    flags += ["host-resolver-rules=MAP * ~NOTFOUND", f"user-data-dir={tmp_path / 'profile'}"]
    flags += ["no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = [BROWSER, *(f"--{flag}" for flag in flags), (tmp_path / "frames.html").as_uri()]
    shown = subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout
    wide, narrow = json.loads(html.unescape(re.search("<body>(.*)</body>", shown, re.S)[1]))
    expected = {"elements": 0, "overflows": False, "tip": True, "texts": [MARKUP] * 3}
    assert wide == expected | {"beside": True}
    assert narrow == expected | {"beside": False}
