"""Every example in the README, the docs and scripts/examples runs."""

import re
import runpy
import sys
from pathlib import Path

import pytest
from matplotlib import pyplot

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SHORT_RUNS = {
    "learn_bandwidth": ("steps = 5", "loo: "),
    "density_loss": ("steps = 5\nbatch_size = 50", "Saved"),
    "train_embedding": ("steps = 5", "held-out accuracy"),
    "flag_unusual_inputs": ("steps = 5\nbank_rows = 512", "of unusual ones"),
    "segment_image": ("longest_side = 30", "segments"),
    "typical_digits": (None, "least typical"),
}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, scope = page.read_text(), {"__name__": "example"}
    for block in re.findall(r"^```python\n(.*?)^```", text, re.M | re.S):
        exec(compile(block, str(page), "exec"), scope)
    pyplot.close("all")
    links = re.findall(r"\]\((?!https?:|#)([^)#\s]+)", text)
    assert [link for link in links if not (page.parent / link).exists()] == []


@pytest.mark.parametrize("name", SHORT_RUNS)
def test_script(name, tmp_path, monkeypatch, capsys):
    settings, expected = SHORT_RUNS[name]
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "scripts" / "examples")
    Path("short.toml").write_text(settings or "")
    monkeypatch.setattr(sys, "argv", [name, *["short.toml"] * bool(settings)])
    runpy.run_path(str(ROOT / "scripts" / "examples" / f"{name}.py"), run_name="__main__")
    assert expected in capsys.readouterr().out
