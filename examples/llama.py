"""A Llama with stacked layers, which reads and writes the folders of `transformers`."""

import json
import math
import shutil
import textwrap
from pathlib import Path
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
import safetensors.numpy
from jax import Array
from jax.typing import DTypeLike

SMALL_FILES = [
    *("config.json", "generation_config.json", "model.safetensors.index.json"),
    *("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "chat_template.jinja"),
    *("special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt"),
    "additional_chat_templates/*.jinja",
]
# Each weight's name in a checkpoint. One with a {} has a layer's number there.
NAMES = {
    "embed": "model.embed_tokens.weight",
    "attention_norm": "model.layers.{}.input_layernorm.weight",
    **{name: f"model.layers.{{}}.self_attn.{name}_proj.weight" for name in "qkvo"},
    "mlp_norm": "model.layers.{}.post_attention_layernorm.weight",
    **{name: f"model.layers.{{}}.mlp.{name}_proj.weight" for name in ("gate", "up", "down")},
    "final_norm": "model.norm.weight",
    "head": "lm_head.weight",
}
STACKED = [name for name, saved in NAMES.items() if "{}" in saved]
# Settings of which only these values are implemented.
IMPLEMENTED = {
    "model_type": ["llama", "mistral"],
    "architectures": [None, ["LlamaForCausalLM"], ["MistralForCausalLM"]],
    "hidden_act": ["silu"],
    "rope_type": ["default", "llama3"],
    **dict.fromkeys(["rope_parameters", "rope_scaling"], [None]),  # Once their keys are taken out.
    **dict.fromkeys(["attention_bias", "mlp_bias", "rope_interleaved"], [False]),
    "attention_dropout": [0],
}
LLAMA_3_ROPE = ["factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"]
# Settings that do not change what the model computes.
HARMLESS = {
    *("bos_token_id", "eos_token_id", "pad_token_id", "dtype", "torch_dtype", "initializer_range"),
    *("use_cache", "return_dict", "gradient_checkpointing", "pretraining_tp", "is_llama_config"),
    *("_name_or_path", "transformers_version", "transformers.js_config"),
}


class InputError(Exception):
    """Something that the user can mend. The message is one line."""


def read_json(path: Path) -> dict:
    try:
        return dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError) as error:
        raise InputError(f"{path} is damaged ({error}). Get it again.") from error


class Llama(NamedTuple):
    """The fields have the names and the defaults of config.json."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    max_position_embeddings: int = 2048
    sliding_window: int | None = None  # Not implemented, so it limits the context.
    rms_norm_eps: float = 1e-6
    tie_word_embeddings: bool = False
    rope_theta: float = 10_000.0
    rope_type: str = "default"
    factor: float | None = None
    low_freq_factor: float | None = None
    high_freq_factor: float | None = None
    original_max_position_embeddings: int | None = None

    @classmethod
    def from_folder(cls, folder: Path) -> Self:
        config = read_json(path := folder / "config.json")
        if (model_type := config.get("model_type")) not in IMPLEMENTED["model_type"]:
            raise InputError(
                f"{path} has model_type={json.dumps(model_type)}. Choose a Llama or a Mistral."
            )
        if model_type == "mistral":
            # With 8 heads, None means the same, and is what saved runs have in their fingerprint.
            groups = None if config.get("num_attention_heads") == 8 else 8
            config = {"sliding_window": 4096, "num_key_value_heads": groups} | config
        rope_key = "rope_parameters" if config.get("rope_parameters") else "rope_scaling"
        rope = config.get(rope_key)
        # Scaling that is given in two places stays under its key, and so is refused.
        if isinstance(rope, dict) and config.keys().isdisjoint(LLAMA_3_ROPE):
            config |= {rope_key: None, **rope}
        known = {*cls._fields, *HARMLESS}
        refused = [
            f"{name}={json.dumps(value)}"
            for name, value in config.items()
            if (value not in IMPLEMENTED[name] if name in IMPLEMENTED else name not in known)
        ]
        if refused:
            listed = textwrap.shorten(", ".join(refused), 80)
            raise InputError(
                f"llama.py does not implement {listed}, in {path}. Choose another model, or add a "
                "setting to HARMLESS in llama.py if it does not change what the model computes."
            )
        needed = [name for name in cls._fields if name not in cls._field_defaults]
        needed += LLAMA_3_ROPE if config.get("rope_type") == "llama3" else []
        if missing := [name for name in needed if not config.get(name)]:
            raise InputError(f"{path} lacks {', '.join(missing)}. Get it again.")
        model = cls(**{name: config[name] for name in cls._fields if name in config})
        for (name, kind), value in zip(cls.__annotations__.items(), model, strict=True):
            if not isinstance(value, kind | int) or (isinstance(value, int | float) and value < 0):
                raise InputError(f"{path} is damaged: {name} cannot be {json.dumps(value)}.")
        if model.num_attention_heads % (model.num_key_value_heads or 1):
            raise InputError(f"{path} is damaged: num_key_value_heads must divide the heads.")
        if model.head_size % 2:
            raise InputError(f"{path} is damaged: a head's size must be even.")
        return model

    @property
    def longest_context(self) -> int:
        return min(self.max_position_embeddings, self.sliding_window or math.inf)

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def shapes(self, dtype: DTypeLike) -> dict[str, jax.ShapeDtypeStruct]:
        """As in a checkpoint, a matrix has a row for each output."""
        width, hidden, layers = self.hidden_size, self.intermediate_size, self.num_hidden_layers
        queries = self.head_size * self.num_attention_heads
        keys = self.head_size * (self.num_key_value_heads or self.num_attention_heads)
        shapes = {
            "embed": (self.vocab_size, width),
            **dict.fromkeys(["attention_norm", "mlp_norm"], (layers, width)),
            "q": (layers, queries, width),
            **dict.fromkeys(["k", "v"], (layers, keys, width)),
            "o": (layers, width, queries),
            **dict.fromkeys(["gate", "up"], (layers, hidden, width)),
            "down": (layers, width, hidden),
            "final_norm": (width,),
            **({} if self.tie_word_embeddings else {"head": (self.vocab_size, width)}),
        }
        return {name: jax.ShapeDtypeStruct(shape, dtype) for name, shape in shapes.items()}

    def loss(self, params: dict[str, Array], rows: Array) -> Array:
        logits = self.logits(params, rows[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, rows[:, 1:]).mean()

    def logits(self, params: dict[str, Array], tokens: Array) -> Array:
        # A CPU multiplies bfloat16 matrices slowly.
        dtype = jnp.float32 if jax.default_backend() == "cpu" else jnp.bfloat16
        layers = {name: params[name] for name in STACKED}
        x, _ = jax.lax.scan(
            jax.checkpoint(self.layer), params["embed"][tokens].astype(dtype), layers
        )
        head = params["embed" if self.tie_word_embeddings else "head"].astype(dtype)
        x = self.normalized(x, params["final_norm"])
        return jnp.matmul(x, head.T, preferred_element_type=jnp.float32)

    def layer(self, x: Array, weights: dict[str, Array]) -> tuple[Array, None]:
        def linear(x: Array, name: str) -> Array:
            return x @ weights[name].astype(x.dtype).T

        h = self.normalized(x, weights["attention_norm"])
        q, k, v = (linear(h, name).reshape(*x.shape[:2], -1, self.head_size) for name in "qkv")
        attended = jax.nn.dot_product_attention(self.rotated(q), self.rotated(k), v, is_causal=True)
        x += linear(attended.reshape(*x.shape[:2], -1), "o")
        h = self.normalized(x, weights["mlp_norm"])
        return x + linear(jax.nn.silu(linear(h, "gate")) * linear(h, "up"), "down"), None

    def normalized(self, x: Array, scale: Array) -> Array:
        wide = x.astype(jnp.float32)
        mean_square = jnp.mean(wide**2, axis=-1, keepdims=True)
        return (wide * jax.lax.rsqrt(mean_square + self.rms_norm_eps) * scale).astype(x.dtype)

    def rotated(self, x: Array) -> Array:
        frequencies = self.rope_theta ** -(np.arange(0, self.head_size, 2) / self.head_size)
        if self.rope_type == "llama3":  # It slows the waves that made few turns in pretraining.
            turns = frequencies * self.original_max_position_embeddings / (2 * np.pi)
            limits = self.low_freq_factor, self.high_freq_factor
            frequencies *= np.interp(turns, limits, (1 / self.factor, 1))
        angles = jnp.arange(x.shape[1])[:, None, None] * jnp.float32(frequencies)
        cos, sin, (a, b) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, axis=-1)
        return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1).astype(x.dtype)


def _parts(name: str, array: Array | jax.ShapeDtypeStruct) -> dict[str, tuple[int, ...]]:
    """The saved arrays that make up a weight, and the index of each in it."""
    if name in STACKED:
        return {NAMES[name].format(layer): (layer,) for layer in range(array.shape[0])}
    return {NAMES[name]: ()}


def _opened(path: Path) -> safetensors.safe_open:
    try:
        return safetensors.safe_open(path, "numpy")
    except (OSError, safetensors.SafetensorError) as error:
        raise InputError(f"{path} is missing or damaged ({error}). Get it again.") from error


def load(folder: Path, like: dict[str, jax.ShapeDtypeStruct]) -> dict[str, Array]:
    """The weights, with the dtypes and shardings of `like`. The host holds one at a time."""
    files, index = ["model.safetensors"], folder / "model.safetensors.index.json"
    if not (folder / files[0]).exists():
        if not index.exists():
            raise InputError(
                f"{folder} has no model.safetensors. Convert its weights to that format."
            )
        files = set((read_json(index).get("weight_map") or {}).values())
    # Old checkpoints hold the frequencies of `rotated` too.
    places = {
        saved: folder / file
        for file in files
        for saved in _opened(folder / file).offset_keys()
        if not saved.endswith("rotary_emb.inv_freq")
    }
    head, embed = NAMES["head"], NAMES["embed"]
    if "head" not in like and places.keys() >= {head, embed}:  # Some tied models are saved so.
        if not np.array_equal(*(_opened(places[name]).get_tensor(name) for name in (head, embed))):
            raise InputError(
                f"{head} in {folder} differs from the embedding that it is tied to. Set "
                "tie_word_embeddings to false in config.json."
            )
        del places[head]
    if odd := sorted(places.keys() ^ {s for name in like for s in _parts(name, like[name])}):
        verb = "should not have" if odd[0] in places else "lacks"
        raise InputError(f"Going by its config.json, {folder} {verb} the weight {odd[0]}.")

    def read(name: str) -> Array:
        weight = np.empty(like[name].shape, like[name].dtype)
        for saved, index in _parts(name, weight).items():
            file = _opened(places[saved])
            dtype, shape = file.get_slice(saved).get_dtype(), file.get_slice(saved).get_shape()
            if dtype not in ("BF16", "F16", "F32") or tuple(shape) != weight[index].shape:
                raise InputError(
                    f"{saved} in {folder} is {dtype} {shape}, but config.json calls for floats "
                    f"of the shape {list(weight[index].shape)}."
                )
            weight[index] = file.get_tensor(saved)
        return jax.device_put(weight, like[name].sharding).block_until_ready()

    return {name: read(name) for name in like}


def save(params: dict[str, Array], source: Path, folder: Path) -> None:
    """Writes a file for each weight, beside the tokenizer and the config from `source`."""
    folder.mkdir(exist_ok=True)
    for pattern in SMALL_FILES:
        for path in source.glob(pattern):
            copy = folder / path.relative_to(source)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)
    files = {}
    for number, (name, array) in enumerate(params.items(), 1):
        file = f"model-{number:05}-of-{len(params):05}.safetensors"
        # Without the copy, JAX would keep the host's array for as long as `array` lives.
        # Safetensors ignores strides, so any other order would scramble the weight.
        weight = np.asarray(array.copy(), order="C")
        parts = {saved: weight[index] for saved, index in _parts(name, weight).items()}
        safetensors.numpy.save_file(parts, folder / file, metadata={"format": "pt"})
        files |= dict.fromkeys(parts, file)
    size, dtype = sum(array.nbytes for array in params.values()), params["embed"].dtype.name
    config = read_json(source / "config.json") | {"dtype": dtype, "torch_dtype": dtype}
    index = {"metadata": {"total_size": size}, "weight_map": files}
    for file, contents in ("config.json", config), ("model.safetensors.index.json", index):
        (folder / file).write_text(json.dumps(contents, indent=2))
