"""Runs the Python in the manual, and the notebooks."""

import re
from pathlib import Path

import nbclient
import nbformat
import pytest

import adam_jax

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(compile(example, page.name, "exec"), names)
    for link in re.findall(r"\]\((?!http|#)([^)#\s]+)[)#]", re.sub(r"(?s)```.*?```", "", text)):
        assert (page.parent / link).exists(), link


def test_the_reference_has_an_example_of_every_name():
    examples = "".join(
        re.findall(r"(?s)```python(.*?)```", (ROOT / "docs/api.md").read_text("utf-8"))
    )
    assert {name for name in adam_jax.__all__ if f"adam_jax.{name}(" not in examples} == set()


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebook(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    assert any(cell.get("outputs") for cell in notebook.cells)
    nbclient.execute(notebook, cwd=tmp_path, timeout=300)
