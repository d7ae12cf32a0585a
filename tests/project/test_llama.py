"""examples/llama.py: its logits, and the folders that it reads and writes."""

import json

import chex
import jax
import llama
import numpy as np
import pytest
import safetensors.numpy

from tests.helpers import relative_error
from tests.project.tiny_llama import CONFIG, loaded, write_model

LLAMA_3 = {
    **{"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0},
    "original_max_position_embeddings": 24,
}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, [1.52857, 0.14589, -0.57936, -1.74968]),
        ({"tie_word_embeddings": True}, [0.75893, 1.05363, -2.279, -0.26261]),
        ({"rope_scaling": LLAMA_3}, [0.39958, 1.84018, 0.53246, -0.23179]),
        ({"rope_parameters": LLAMA_3 | {"rope_theta": 9.0}}, [0.92168, 0.01368, 0.24495, -1.63895]),
        ({"model_type": "mistral", "sliding_window": None}, [1.52857, 0.14589, -0.57936, -1.74968]),
    ],
)
@pytest.mark.sweep(3)
def test_logits_are_those_of_transformers(changes, expected, tmp_path):
    """The expected values are from transformers 5.27, in float32."""
    model, params = loaded(write_model(tmp_path, **changes))
    logits = jax.jit(model.logits)(params, np.arange(16)[None])
    np.testing.assert_allclose(logits[0, -1, :4], expected, atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, 'model_type="gpt2"'),
        ({"rms_norm_eps": "1e-5"}, "rms_norm_eps cannot be"),
        ({"rope_scaling": LLAMA_3, "rope_parameters": LLAMA_3}, "implement rope_scaling="),
        ({"rope_scaling": LLAMA_3, "factor": 2}, "implement rope_scaling="),
        ({"attention_bias": True}, "attention_bias=true"),
        ({"rope_scaling": {"rope_type": "yarn"}}, 'rope_type="yarn"'),
        ({"rope_scaling": {"rope_type": "llama3"}}, "lacks factor"),
        ({"rope_scaling": "linear"}, 'rope_scaling="linear"'),
        ({"num_key_value_heads": 3}, "num_key_value_heads must divide"),
        ({"head_dim": 7}, "must be even"),
        ({"num_hidden_layers": -1}, "num_hidden_layers cannot be -1"),
        ({"no_rope_layers": [1, 0]}, "no_rope_layers"),
        ({"num_hidden_layers": 1}, "should not have the weight model.layers.1"),
        ({"num_hidden_layers": 3}, "lacks the weight model.layers.2"),
        ({"head_dim": 4}, r"q_proj.weight .* \[32, 16\].* \[16, 16\]"),
    ],
)
def test_a_config_that_is_not_implemented_or_not_of_these_weights(changes, message, tmp_path):
    with pytest.raises(llama.InputError, match=message):
        loaded(write_model(tmp_path, **changes))


def test_shards_are_written_and_read_and_no_other_file_is_copied(tmp_path):
    _, params = loaded(base := write_model(tmp_path / "base"))
    (base / "my_tokens.npy").touch()
    llama.save(params, base, tmp_path / "saved")
    chex.assert_trees_all_equal(loaded(tmp_path / "saved")[1], params)
    assert not (tmp_path / "saved/my_tokens.npy").exists()
    next((tmp_path / "saved").glob("model-00002*")).unlink()
    with pytest.raises(llama.InputError, match="model-00002.* is missing"):
        loaded(tmp_path / "saved")
    (tmp_path / "saved/model.safetensors.index.json").write_text('{"weight_map": null}')
    with pytest.raises(llama.InputError, match="lacks the weight"):
        loaded(tmp_path / "saved")


def test_a_gpu_has_bfloat16_activations(tmp_path, monkeypatch):
    (model, params), tokens = loaded(write_model(tmp_path)), np.arange(16)[None]
    exact = jax.jit(lambda: model.logits(params, tokens))()
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert 1e-3 < relative_error(jax.jit(lambda: model.logits(params, tokens))(), exact) < 0.05


def test_weights_that_were_cut_short(tmp_path):
    file = write_model(tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(llama.InputError, match="model.safetensors is missing or damaged"):
        loaded(tmp_path)


def test_a_tied_model_may_hold_a_copy_of_its_embedding_as_its_head(tmp_path):
    _, params = loaded(write_model(tmp_path, tie_word_embeddings=True))
    weights = safetensors.numpy.load_file(file := tmp_path / "model.safetensors")
    head = weights["model.embed_tokens.weight"].copy()
    safetensors.numpy.save_file(weights | {"lm_head.weight": head}, file)
    chex.assert_trees_all_equal(loaded(tmp_path)[1], params)
    head[-1, -1] += 1
    safetensors.numpy.save_file(weights | {"lm_head.weight": head}, file)
    with pytest.raises(llama.InputError, match="differs .* Set tie_word_embeddings to false"):
        loaded(tmp_path)


@pytest.mark.parametrize(("kind", "heads"), [("mistral", 8), ("llama", 32)])
def test_each_kind_of_model_has_its_own_default_for_key_heads(kind, heads, tmp_path):
    config = CONFIG | {"model_type": kind, "num_attention_heads": 32}
    del config["num_key_value_heads"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert llama.Llama.from_folder(tmp_path).shapes("float32")["k"].shape == (2, heads * 8, 16)


@pytest.mark.parametrize(
    ("kind", "message"),
    [("gemma3", 'model_type="gemma3". Choose a Llama or a Mistral'), ("llama", "setting_0=")],
)
def test_an_unsupported_model_gets_a_short_error(kind, message, tmp_path):
    settings = {f"setting_{number}": ["full_attention"] * 30 for number in range(20)}
    with pytest.raises(llama.InputError, match=message) as refused:
        loaded(write_model(tmp_path, model_type=kind, **settings))
    assert len(str(refused.value).replace(str(tmp_path), "")) < 250


def test_every_chat_template_is_saved(tmp_path):
    _, params = loaded(base := write_model(tmp_path / "base"))
    (base / "additional_chat_templates").mkdir()
    (tmp_path / "blob").write_text("{{ tools }}")
    (base / "additional_chat_templates/tools.jinja").symlink_to(tmp_path / "blob")  # As on the hub.
    llama.save(params, base, tmp_path / "saved")
    (tmp_path / "blob").unlink()
    assert (tmp_path / "saved/additional_chat_templates/tools.jinja").read_text() == "{{ tools }}"


def test_weights_are_saved_in_c_order_whatever_their_layout(tmp_path):
    class ColumnMajor(np.ndarray):
        """Stands for an array on a device whose copies keep its layout."""

        def copy(self):
            return super().copy(order="F")

    _, params = loaded(base := write_model(tmp_path / "base"))
    turned = {name: np.asfortranarray(x).view(ColumnMajor) for name, x in params.items()}
    llama.save(turned, base, tmp_path / "saved")
    chex.assert_trees_all_equal(loaded(tmp_path / "saved")[1], params)


def test_a_mistral_with_8_heads_keeps_the_fields_that_its_checkpoints_record(tmp_path):
    config = CONFIG | {"model_type": "mistral", "num_attention_heads": 8}
    del config["num_key_value_heads"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert llama.Llama.from_folder(tmp_path).num_key_value_heads is None
