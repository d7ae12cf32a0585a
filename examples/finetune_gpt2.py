"""Fine-tunes all of distilgpt2, on the IMDB reviews or on a text file of your own.

    pip install '.[examples]'
    python examples/finetune_gpt2.py --text book.txt --state-format 8bit --master-bits 24

After an interruption, the same command carries on from the last checkpoint in --out.
"""

import argparse
import functools
import json
import sys
from collections.abc import Callable
from pathlib import Path

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import safetensors.flax
import tokenizers
from flax import nnx
from jax import Array
from matplotlib.figure import Figure
from tqdm import trange

import adam_jax
from adam_jax.paper import InputError, data

LARGEST_TEXT = 200 * 2**20
HELD_OUT_BATCHES = 8


class Block(nnx.Module):
    def __init__(self, width: int, heads: int, rngs: nnx.Rngs) -> None:
        self.heads = heads
        self.ln_1, self.ln_2 = (nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs) for _ in range(2))
        linear = functools.partial(nnx.Linear, rngs=rngs)
        self.attn = nnx.Dict(c_attn=linear(width, 3 * width), c_proj=linear(width, width))
        self.mlp = nnx.Dict(c_fc=linear(width, 4 * width), c_proj=linear(4 * width, width))

    def __call__(self, x: Array) -> Array:
        qkv = self.attn["c_attn"](self.ln_1(x)).reshape(*x.shape[:2], 3, self.heads, -1)
        mixed = jax.nn.dot_product_attention(*jnp.unstack(qkv, axis=2), is_causal=True)
        x += self.attn["c_proj"](mixed.reshape(x.shape))
        return x + self.mlp["c_proj"](nnx.gelu(self.mlp["c_fc"](self.ln_2(x))))


class GPT2(nnx.Module):
    """Its parts have the checkpoint's names. Activations are float32, whatever the weights are."""

    def __init__(self, config: dict[str, int], rngs: nnx.Rngs) -> None:
        width = config["n_embd"]
        self.wte = nnx.Embed(config["vocab_size"], width, dtype=jnp.float32, rngs=rngs)
        self.wpe = nnx.Embed(config["n_positions"], width, dtype=jnp.float32, rngs=rngs)
        self.h = nnx.List(Block(width, config["n_head"], rngs) for _ in range(config["n_layer"]))
        self.ln_f = nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs)

    def __call__(self, tokens: Array) -> Array:
        x = self.wte(tokens) + self.wpe(jnp.arange(tokens.shape[1]))
        for block in self.h:
            x = block(x)
        return self.wte.attend(self.ln_f(x))


def find_model(name: str) -> Path:
    files = ["config.json", "model.safetensors", "tokenizer.json"]
    if not Path(name).is_dir():
        name = huggingface_hub.snapshot_download(name, allow_patterns=files)
    for file in files:
        if not (Path(name) / file).is_file():
            raise InputError(f"{name} has no {file}. Give --model a GPT-2 model's name or folder.")
    return Path(name)


def load_model(folder: Path) -> tuple[nnx.GraphDef, nnx.State]:
    config = json.loads((folder / "config.json").read_text())
    graph, params = nnx.split(nnx.eval_shape(lambda: GPT2(config, nnx.Rngs(0))))
    saved = safetensors.flax.load_file(folder / "model.safetensors")
    saved = {name.removeprefix("transformer."): array for name, array in saved.items()}

    def weight(path: jax.tree_util.KeyPath, _: Array) -> Array:
        module, _, kind = jax.tree_util.keystr(path, simple=True, separator=".").rpartition(".")
        return saved[f"{module}.{'bias' if kind == 'bias' else 'weight'}"].astype(jnp.float32)

    return graph, jax.tree.map_with_path(weight, nnx.to_pure_dict(params))


def load_sequences(folder: Path, options: argparse.Namespace) -> tuple[np.ndarray, np.ndarray]:
    """Rows of tokens to train on, and rows from the end of the text to hold out."""
    if options.text is None:
        texts = list(np.random.default_rng(0).permutation(data.reviews(options.data_dir)[0].inputs))
    elif options.text.stat().st_size > LARGEST_TEXT:
        raise InputError(f"{options.text} is over {LARGEST_TEXT >> 20} MiB. Use a part of it.")
    else:
        texts = options.text.read_text(encoding="utf-8-sig").splitlines(keepends=True)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokens = np.int32([token for text in tokenizer.encode_batch(texts) for token in text.ids])
    length, held_out = options.context + 1, HELD_OUT_BATCHES * options.batch
    rows = tokens[: len(tokens) // length * length].reshape(-1, length)
    if len(rows) < 2 * held_out:
        raise InputError(
            f"The text has {len(tokens)} tokens, and needs {2 * held_out * length}. Use a longer "
            "one, or a smaller --batch or --context."
        )
    return rows[:-held_out], rows[-held_out:]


def make_optimizer(options: argparse.Namespace) -> optax.GradientTransformation:
    steps, ours = options.steps, options.optimizer == "adam_jax"
    rate = optax.warmup_cosine_decay_schedule(0.0, options.learning_rate, steps // 10, steps)
    adamw = (adam_jax if ours else optax).adamw
    tx = (adam_jax if ours else optax).chain(
        optax.clip_by_global_norm(1.0),
        adamw(rate, weight_decay=0.1, mask=lambda tree: jax.tree.map(lambda x: x.ndim > 1, tree)),
        **({"state_format": options.state_format} if ours else {}),
    )
    if options.accumulate > 1:
        tx = optax.MultiSteps(tx, options.accumulate)
    if not ours:
        return tx
    return adam_jax.chain(tx, state_format=options.state_format, master_bits=options.master_bits)


def start(
    tx: optax.GradientTransformation, weights: nnx.State, options: argparse.Namespace
) -> tuple[nnx.State, optax.OptState]:
    params = jax.tree.map(lambda weight: jnp.array(weight, options.dtype), weights)
    state = tx.init(params)
    if options.master_bits:
        return adam_jax.load_master_weights(state, params, weights)
    return params, state


def make_steps(
    graph: nnx.GraphDef, tx: optax.GradientTransformation, master: bool
) -> tuple[Callable, Callable]:
    def loss(params: nnx.State, rows: Array) -> Array:
        logits = nnx.merge(graph, params)(rows[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, rows[:, 1:]).mean()

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def train(params: nnx.State, state: optax.OptState, rows: Array) -> tuple:
        updates, state = tx.update(jax.grad(loss)(params, rows), state, params)
        return optax.apply_updates(params, updates), state

    @jax.jit
    def evaluate(params: nnx.State, state: optax.OptState, rows: Array) -> Array:
        params = adam_jax.master_weights(state, params) if master else params
        batches = rows.reshape(HELD_OUT_BATCHES, -1, rows.shape[1])
        return jax.lax.map(functools.partial(loss, params), batches).mean()

    return train, evaluate


def batches(rows: np.ndarray, step: int, options: argparse.Namespace) -> np.ndarray:
    """They depend on the step alone, so a resumed run sees what an unbroken one would."""
    return np.random.default_rng(step).choice(rows, (options.accumulate, options.batch))


def finetune(options: argparse.Namespace) -> dict[str, float]:
    folder = find_model(options.model)
    rows, held_out = load_sequences(folder, options)
    graph, weights = load_model(folder)
    if options.context > len(weights["wpe"]["embedding"]):
        raise InputError(f"--context must be at most {len(weights['wpe']['embedding'])}.")
    tx = make_optimizer(options)
    params, state = start(tx, weights, options)
    train, evaluate = make_steps(graph, tx, master=bool(options.master_bits))
    del weights

    settings = {name: str(value) for name, value in vars(options).items() if name != "out"}
    keep_one = ocp.CheckpointManagerOptions(max_to_keep=1)
    with ocp.CheckpointManager(options.out.resolve() / "checkpoints", options=keep_one) as manager:
        if done := manager.latest_step() or 0:
            notes = manager.metadata(done).custom_metadata
            if notes["settings"] != settings:
                raise InputError(
                    f"{options.out} holds a run with other options. Choose a new --out."
                )
            params, state = manager.restore(done, args=ocp.args.StandardRestore((params, state)))
        losses = notes["losses"] if done else {"0": float(evaluate(params, state, held_out))}
        for step in (progress := trange(done + 1, options.steps + 1, unit="step")):
            for batch in batches(rows, step, options):
                params, state = train(params, state, batch)
            if step % options.save_every == 0 or step == options.steps:
                losses[str(step)] = float(evaluate(params, state, held_out))
                progress.set_postfix(loss=losses[str(step)])
                notes = {"settings": settings, "losses": dict(losses)}
                manager.save(
                    step, args=ocp.args.StandardSave((params, state)), custom_metadata=notes
                )

    figure = Figure(layout="constrained")
    axes = figure.add_subplot(xlabel="step", ylabel="held-out loss")
    axes.plot(*zip(*sorted((int(step), loss) for step, loss in losses.items()), strict=True), "o-")
    figure.savefig(options.out / "loss.png")
    print(f"held-out loss: {losses['0']:.4f} -> {losses[str(options.steps)]:.4f}")
    return losses


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    add = parser.add_argument
    add("--model", default="distilbert/distilgpt2", help="a name on the model hub, or a folder")
    add("--text", type=Path, help="a UTF-8 file; by default, the IMDB reviews")
    add("--data-dir", type=Path, help="a folder with the reviews; by default they are downloaded")
    add("--optimizer", choices=["adam_jax", "optax"], default="adam_jax")
    add("--dtype", choices=["float32", "bfloat16"], default="bfloat16", help="of the weights")
    add("--state-format", choices=["auto", "float32", "16bit", "8bit"], default="auto")
    add("--master-bits", type=int, choices=[24, 32])
    add("--learning-rate", type=float, default=5e-5)
    counts = {"steps": 300, "batch": 4, "accumulate": 2, "context": 128, "save-every": 50}
    for name, default in counts.items():
        add(f"--{name}", type=int, default=default, help=f"default: {default}")
    add("--out", type=Path, default=Path("results/gpt2"), help="for checkpoints and loss.png")
    options = parser.parse_args(arguments)
    for name in [*counts, "learning-rate"]:
        if not 0 < getattr(options, name.replace("-", "_")) < np.inf:
            parser.error(f"--{name} must be a positive number")
    if options.optimizer == "optax" and (options.master_bits or options.state_format != "auto"):
        parser.error("--state-format and --master-bits need --optimizer adam_jax")
    return options


def main(arguments: list[str] | None = None) -> None:
    try:
        finetune(parse(arguments))
    except UnicodeDecodeError:
        sys.exit("The text is not UTF-8. Save it as UTF-8.")
    except (InputError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
