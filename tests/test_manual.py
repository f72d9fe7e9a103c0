"""The README, the manual and the examples run as written."""

import re
import runpy
import sys
from pathlib import Path

import jax
import pytest

import jaxmc
from tests.support import heavy_if

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python[^\n]*\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
HEAVY = {"devices.md", "eight_schools.py", "quickstart.py"}


def blocks(page):
    return BLOCK.findall(page.read_text(encoding="utf-8"))


@pytest.mark.parametrize(
    "page",
    [heavy_if(page, page.name in HEAVY) for page in PAGES if blocks(page)],
    ids=lambda page: page.name,
)
def test_code_blocks(page, monkeypatch):
    monkeypatch.setattr(sys, "argv", [page.name])
    names = {"jax": jax, "jnp": jax.numpy, "mc": jaxmc, "key": jax.random.key(0)}
    for block in blocks(page):
        exec(compile(block, page.name, "exec"), names)


@pytest.mark.parametrize(
    "script",
    [heavy_if(script, script.name in HEAVY) for script in sorted(ROOT.glob("examples/*.py"))],
    ids=lambda script: script.name,
)
def test_examples_meet_their_own_checks(script, capsys):
    runpy.run_path(str(script), run_name="__main__")
    assert capsys.readouterr().out
