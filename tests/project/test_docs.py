"""Runs the Python in the manual, and the notebooks."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import nbclient
import nbformat
import numpy as np
import optax
import pytest

import adam_jax
from tests.helpers import step

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
LONG_PAGES = ["recipes", "state"]


def assert_bfloat16_follows_float32(tx, params):
    random = np.random.default_rng(0)
    start, grads = (
        jax.tree.map(lambda x: jnp.bfloat16(random.uniform(0.5, 1, x.shape)), params) for _ in "ab"
    )

    def moved(dtype):
        weights, g = optax.tree.cast((start, grads), dtype)
        end, _ = jax.lax.fori_loop(
            0, 300, lambda _, c: step(tx, *c, g), (weights, tx.init(weights))
        )
        before, after = (
            np.concatenate([np.float64(x).ravel() for x in jax.tree.leaves(t)])
            for t in (start, end)
        )
        return after - before

    actual, expected = moved(jnp.bfloat16), moved(jnp.float32)
    np.testing.assert_allclose(actual @ expected / (expected @ expected), 1, atol=0.04)


def unrolled(params):
    layers = {
        f"layer_{n}": jax.tree.map(lambda x, n=n: x[n], params["stacked_layers"]) for n in range(2)
    }
    return {"embed": params["embed"], "head": params["head"], **layers}


def assert_stacking_changes_nothing(tx, params):
    @jax.jit
    def moved(start, grads):
        end, _ = jax.lax.fori_loop(0, 8, lambda _, c: step(tx, *c, grads), (start, tx.init(start)))
        return optax.tree.sub(end, start)

    random = np.random.default_rng(0)

    def drawn(like):  # Each layer has a size of its own, which a shared norm would show.
        sizes = random.lognormal(size=like.shape[:1] + (1,) * (like.ndim - 1))
        return np.float32(random.normal(0, 0.1, like.shape) * sizes)

    start, grads = (jax.tree.map(drawn, params) for _ in "ab")
    actual, expected = unrolled(moved(start, grads)), moved(unrolled(start), unrolled(grads))
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.linalg.norm(a - b) <= 0.02 * np.linalg.norm(b)


def headings(page):
    titles = re.findall(r"(?m)^#+ (.*)", page.read_text(encoding="utf-8"))
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=[pytest.mark.slow] * (page.stem in LONG_PAGES)) for page in PAGES],
    ids=lambda page: page.name,
)
def test_examples_run_and_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    for link in re.findall(r"\]\((?!http)(\S+?)\)", re.sub(r"(?s)```.*?```", "", text)):
        file, _, heading = link.partition("#")
        target = page.parent / (file or page.name)
        assert target.exists() and (not heading or heading in headings(target)), link
    for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        if "import torch" in example:
            pytest.importorskip("torch")
        exec(compile(example, page.name, "exec"), names)
        if re.search(r"(?m)^tx = ", example):
            params = names.get("params", jnp.ones(4096))
            assert_bfloat16_follows_float32(
                names["tx"], params if optax.tree.size(params) > 999 else jnp.ones(4096)
            )


@pytest.mark.slow
def test_each_recipe_treats_stacked_layers_as_it_does_separate_ones():
    text, names = (ROOT / "docs/recipes.md").read_text(encoding="utf-8"), {"__name__": "__main__"}
    for example in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(example, names)
        if re.search(r"(?m)^tx = ", example):
            assert_stacking_changes_nothing(names["tx"], names["params"])


@pytest.mark.parametrize(
    "recipe",
    re.findall(r"(?m)^\| `\w+\(lr.*?` \| `(.*?)`", (ROOT / "docs/migrating.md").read_text("utf-8")),
)
@pytest.mark.sweep(3)
def test_recipes_for_other_frameworks(recipe):
    values = {"optax": optax, "lr": 1e-4, "λ": 0.1, "γ": 0.5, "c": False, "n": True}
    assert_bfloat16_follows_float32(eval(recipe, vars(adam_jax) | values), jnp.ones(4096))


def test_the_overview_has_a_line_for_every_name():
    listed = re.findall(r"(?m)^\| `(\w+)` \|", (ROOT / "docs/api.md").read_text("utf-8"))
    assert set(adam_jax.__all__) - set(listed) == set()


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebook(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    assert any(cell.get("outputs") for cell in notebook.cells)
    nbclient.execute(notebook, cwd=tmp_path, timeout=300)
