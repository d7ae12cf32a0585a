"""examples/word2vec.py, on a few made-up reviews."""

import re

import jax
import numpy as np
import pytest

from examples import word2vec
from tests.project.test_data import write_imdb


@pytest.mark.slow
def test_word2vec(tmp_path, capsys):
    word2vec.main(["--data-dir", str(write_imdb(tmp_path)), "--steps", "40", "--rates", "0.03"])
    losses = re.findall(r": loss ([\d.]+)", capsys.readouterr().out)
    # Every row is in every batch here, so the two must agree.
    np.testing.assert_allclose(float(losses[0]), float(losses[1]), rtol=1e-3)
    assert float(losses[0]) < 0.8 * 6 * jax.nn.softplus(0.0)
