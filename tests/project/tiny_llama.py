"""A tiny model's folder and a text in its words, for the tests of the examples."""

import json

import jax.numpy as jnp
import llama
import numpy as np
import safetensors.numpy
import tokenizers

WORDS = ["one", "two", "café", "“four”", "five", "six", "\n"]
TEXT = " ".join(WORDS * 60)
CONFIG = {
    **{"model_type": "llama", "vocab_size": 16, "hidden_size": 16, "intermediate_size": 24},
    **{"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8},
    **{"max_position_embeddings": 32, "rope_theta": 50.0, "rms_norm_eps": 0.01},
}


def write_model(folder, **changes):
    layer = {
        **dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (16,)),
        **{"self_attn.q_proj": (32, 16), "self_attn.k_proj": (16, 16)},
        **{"self_attn.v_proj": (16, 16), "self_attn.o_proj": (16, 32)},
        **{"mlp.gate_proj": (24, 16), "mlp.up_proj": (24, 16), "mlp.down_proj": (16, 24)},
    }
    shapes = {f"model.layers.{n}.{name}": shape for n in range(2) for name, shape in layer.items()}
    shapes |= {"model.embed_tokens": (16, 16), "model.norm": (16,)}
    shapes |= {} if changes.get("tie_word_embeddings") else {"lm_head": (16, 16)}
    random = np.random.RandomState(0)
    weights = {
        f"{name}.weight": random.normal(len(shape) == 1, 0.3, shape).astype(jnp.bfloat16)
        for name, shape in shapes.items()
    }
    folder.mkdir(exist_ok=True)
    safetensors.numpy.save_file(weights, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    vocabulary = {word: number for number, word in enumerate(["?", *WORDS])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Split(" ", "removed")
    tokenizer.truncation = tokenizers.Truncation(4)
    tokenizer.save(folder / "tokenizer.json")
    return folder


def loaded(folder):
    model = llama.Llama.from_folder(folder)
    return model, llama.load(folder, model.shapes("bfloat16"))
