"""The programs in examples/, on a tiny model and a few made-up reviews."""

import json
import re

import jax
import numpy as np
import pytest
import safetensors.numpy
import tokenizers

from examples import finetune_gpt2, word2vec
from tests.project.test_data import write_imdb

WORDS = ["one", "two", "three", "four", "five", "six", "seven"]


@pytest.fixture
def arguments(tmp_path):
    sizes = {"wte": (8, 16), "wpe": (8, 16), "ln_f": (16,), "h.0.ln_1": (16,), "h.0.ln_2": (16,)}
    sizes |= {"h.0.attn.c_attn": (16, 48), "h.0.attn.c_proj": (16, 16)}
    sizes |= {"h.0.mlp.c_fc": (16, 64), "h.0.mlp.c_proj": (64, 16)}
    random, weights = np.random.default_rng(0), {}
    for name, shape in sizes.items():
        weights[f"transformer.{name}.weight"] = np.float32(
            random.normal(len(shape) == 1, 0.1, shape)
        )
        weights[f"transformer.{name}.bias"] = np.zeros(shape[-1], "f")
    safetensors.numpy.save_file(weights, tmp_path / "model.safetensors")
    config = {"n_embd": 16, "n_head": 2, "n_layer": 1, "n_positions": 8, "vocab_size": 8}
    (tmp_path / "config.json").write_text(json.dumps(config))
    vocabulary = {word: number for number, word in enumerate(["?", *WORDS])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "text").write_text((" ".join(WORDS) + "\r\n") * 60, encoding="utf-8-sig")
    options = "--steps 20 --save-every 10 --batch 2 --context 8 --learning-rate 0.03"
    return f"--model {tmp_path} --text {tmp_path}/text --out {tmp_path}/out {options}".split()


@pytest.mark.slow
def test_finetuning_learns_and_resumes_where_it_stopped(arguments, tmp_path, monkeypatch):
    arguments += ["--state-format", "8bit", "--master-bits", "24"]
    monkeypatch.setattr(finetune_gpt2, "make_steps", compiled_once(finetune_gpt2.make_steps))
    unbroken = finetune_gpt2.finetune(
        finetune_gpt2.parse([*arguments, "--out", f"{tmp_path}/whole"])
    )
    assert unbroken["20"] < unbroken["0"] / 2

    batches, seen = finetune_gpt2.batches, []

    def interrupted_once(rows, step, options):
        seen.append(step)
        if len(seen) == 15:
            raise KeyboardInterrupt
        return batches(rows, step, options)

    monkeypatch.setattr(finetune_gpt2, "batches", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        finetune_gpt2.main(arguments)
    assert finetune_gpt2.finetune(finetune_gpt2.parse(arguments)) == unbroken
    assert seen[15] == 11 and (tmp_path / "out/loss.png").exists()
    with pytest.raises(SystemExit, match="other options"):
        finetune_gpt2.main([*arguments, "--master-bits", "32"])


def compiled_once(make_steps):
    made = []
    return lambda *args, **kwargs: (made or made.append(make_steps(*args, **kwargs)) or made)[0]


@pytest.mark.parametrize(
    ("text", "message"), [(b"one two", "has 2 tokens"), ("one".encode("utf-16"), "not UTF-8")]
)
def test_a_text_that_cannot_be_used(arguments, tmp_path, text, message):
    (tmp_path / "text").write_bytes(text)
    with pytest.raises(SystemExit, match=message):
        finetune_gpt2.main(arguments)


@pytest.mark.slow
def test_word2vec(tmp_path, capsys):
    word2vec.main(["--data-dir", str(write_imdb(tmp_path)), "--steps", "40", "--rates", "0.03"])
    losses = re.findall(r": loss ([\d.]+)", capsys.readouterr().out)
    # Every row is in every batch here, so the two must agree.
    np.testing.assert_allclose(float(losses[0]), float(losses[1]), rtol=1e-3)
    assert float(losses[0]) < 0.8 * 6 * jax.nn.softplus(0.0)
