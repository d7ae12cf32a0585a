"""Fine-tunes all the weights of a Llama-style model on a text file. It needs llama.py beside it.

    pip install '.[examples]'
    python examples/finetune.py --text book.txt

For a 7B model on a 24 GB card, add --optimizer factored_adamw --state-format 4bit --batch 1.
Ctrl-C saves the run, and the same command resumes it.
"""

import argparse
import contextlib
import errno
import hashlib
import json
import logging
import math
import os
import re
import shutil
import signal
import sys
import textwrap
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import huggingface_hub
import jax
import llama
import numpy as np
import optax
import orbax.checkpoint as ocp
import webencodings
from jax import Array
from llama import InputError, Llama
from matplotlib.figure import Figure
from safetensors import SafetensorError
from tokenizers import CompiledTokenizer, Tokenizer
from tqdm import trange

import adam_jax

OPTIMIZERS = {
    "optax": optax.adamw,
    "adamw": adam_jax.adamw,
    "factored_adamw": adam_jax.factored_adamw,
}
FORMATS = ["auto", "float32", "16bit", "8bit", "4bit"]
LARGEST_TEXT = 200 * 2**20
# These may change when a run resumes. The text is compared by its tokens.
FREE_TO_CHANGE = {"out", "save_every", "usual_step", "encoding"}


def make_step(model: Llama, options: argparse.Namespace) -> tuple[Callable, Callable]:
    """The optimizer's `init`, and a step that returns (params, state, loss, gradient norm)."""
    steps, ours = options.steps, options.optimizer != "optax"
    adamw = OPTIMIZERS[options.optimizer](
        optax.warmup_cosine_decay_schedule(0.0, options.learning_rate, steps // 10, steps),
        weight_decay=0.1,
        # A stack of norms' scales has two axes, so only its name tells it from a matrix.
        mask=lambda params: {name: not name.endswith("norm") for name in params},
        **({"state_format": options.state_format} if ours else {}),
    )
    clip = optax.clip_by_global_norm(options.max_norm) if options.max_norm else optax.identity()
    tx = (adam_jax if ours else optax).chain(clip, adamw)
    if not options.usual_step:
        return tx.init, adam_jax.step_in_backward(model.loss, tx)

    def usual_step(params: optax.Params, state: optax.OptState, rows: Array) -> tuple:
        loss, grads = jax.value_and_grad(model.loss)(params, rows)
        updates, state = tx.update(grads, state, params)
        return optax.apply_updates(params, updates), state, loss, optax.tree.norm(grads)

    return tx.init, usual_step


def sharded(like: jax.ShapeDtypeStruct, axis: int = -1) -> jax.ShapeDtypeStruct:
    """Split over all devices if they divide the axis. The last axis is never that of the layers."""
    mesh = jax.make_mesh((jax.device_count(),), ("devices",), (jax.sharding.AxisType.Auto,))
    spec = [None] * like.ndim
    if like.ndim and like.shape[axis] % mesh.size == 0:
        spec[axis] = "devices"
    sharding = jax.NamedSharding(mesh, jax.P(*spec))
    return jax.ShapeDtypeStruct(like.shape, like.dtype, sharding=sharding)


def compile_step(model: Llama, options: argparse.Namespace) -> tuple[Callable, jax.stages.Compiled]:
    """`make_step` for all devices. The step is compiled before any weight exists."""
    init, step = make_step(model, options)
    params = model.shapes(options.dtype)
    params, state = jax.tree.map(sharded, (params, jax.eval_shape(init, params)))
    rows = jax.ShapeDtypeStruct((options.batch, options.context + 1), np.int32)
    layout = jax.tree.map(lambda like: like.sharding, (params, state))
    inputs, outputs = (*layout, sharded(rows, axis=0).sharding), (*layout, None, None)
    step = jax.jit(step, donate_argnums=(0, 1), in_shardings=inputs, out_shardings=outputs)
    return jax.jit(init, out_shardings=layout[1]), step.lower(params, state, rows).compile()


def peak_bytes(step: jax.stages.Compiled) -> int:
    memory = step.memory_analysis()
    new_outputs = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.argument_size_in_bytes + memory.temp_size_in_bytes + new_outputs


def find_model(name: str, files: list[str]) -> Path:
    if Path(name).is_dir():
        return Path(name).resolve()
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=files))
    except Exception as error:  # Each of the hub's ways to download raises its own kinds.
        if "No space left" in str(error):
            raise InputError(
                f"The disk is too full for {name}. Free some space, or set HF_HOME to another disk."
            ) from error
        raise InputError(
            f"{name} is not a folder, and its download failed ({type(error).__name__}). Check the "
            "name and your connection, and try again. A gated model needs `hf auth login`."
        ) from error


def load_tokenizer(folder: Path, model: Llama) -> CompiledTokenizer:
    try:
        settings = Tokenizer.from_file(folder / "tokenizer.json")
        settings.truncation = settings.padding = None
        tokenizer = settings.compile()
        if not tokenizer.encode("a", add_special_tokens=False).ids:
            raise ValueError("it has no token for the letter a")
    except (OSError, ValueError) as error:
        raise InputError(f"{folder}/tokenizer.json is missing or damaged ({error}).") from error
    if max(tokenizer.get_vocab().values()) >= model.vocab_size:
        raise InputError(f"The tokenizer in {folder} has more tokens than the model's vocab_size.")
    return tokenizer


def read_text(path: Path, encoding: str) -> str:
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson"):
        raise InputError(f"{path} is JSON, but --text takes plain text. Put its text in a .txt.")
    if path.stat().st_size > LARGEST_TEXT:
        raise InputError(f"{path} is over {LARGEST_TEXT >> 20} MiB. Use a part of it.")
    if path.stat().st_size < 4:
        raise InputError(f"{path} is empty, or nearly. Use a longer text.")
    remedy = "Save it as UTF-8, or give its --encoding, such as windows-1252 or utf-16le."
    try:
        # A byte-order mark overrules the encoding.
        text, _ = webencodings.decode(path.read_bytes(), encoding, errors="strict")
    except UnicodeDecodeError as error:
        raise InputError(
            f"{path} has another encoding, or a broken character near byte {error.start}. {remedy}"
        ) from error
    if "\0" in text:  # UTF-16 with no mark can be valid UTF-8.
        raise InputError(f"{path} has null characters, which plain text does not. {remedy}")
    return re.sub(r"\r\n?", "\n", text)


def rows_of(text: str, tokenizer: CompiledTokenizer, context: int) -> np.ndarray:
    """Rows of `context` + 1 tokens, each with the model's start token if it has one."""
    # In one piece, a long text would take a hundred times its size in memory.
    pieces = (text[i : i + 2**20] for i in range(0, len(text) + 1, 2**20))
    tokens = np.concatenate(
        [np.int32(tokenizer.encode(piece, add_special_tokens=False).ids) for piece in pieces]
    )
    framed, bare = (tokenizer.encode("a", add_special_tokens=add).ids for add in (True, False))
    start = np.int32(framed[: framed.index(bare[0])])
    count = len(tokens) // (length := context + 1 - len(start))
    if count < 2:
        raise InputError(
            f"The text has {len(tokens)} tokens, and needs {2 * length}. Use a longer one, or a "
            "smaller --context."
        )
    return np.hstack([np.tile(start, (count, 1)), tokens[: count * length].reshape(count, -1)])


def batch_at(step: int, rows: np.ndarray, size: int) -> np.ndarray:
    """Goes through the rows in one shuffled order, so a resumed run needs only its step."""
    order = np.random.default_rng(0).permutation(len(rows))
    return rows[order.take(np.arange((step - 1) * size, step * size) % len(rows))]


def fingerprint(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()[:12]


@contextlib.contextmanager
def reading_checkpoint(out: Path) -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, MemoryError, PermissionError):
        raise  # The checkpoint may be whole.
    except Exception as error:  # Orbax raises no narrower kind for a damaged array.
        message = f"{out / 'checkpoints'} is damaged, or another program's. Choose a new --out."
        raise InputError(message) from error


@contextlib.contextmanager
def saving(out: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SafetensorError) as error:  # Orbax's arrays raise ValueError.
        # The libraries bury the system's few words in a long report.
        causes = [cause for cause in map(os.strerror, errno.errorcode) if cause in str(error)]
        cause = max(causes, key=len, default=textwrap.shorten(str(error), 200))
        raise InputError(
            f"Could not save in {out} ({cause}). Free some space or check the permissions, and "
            "the same command carries on from the last checkpoint."
        ) from error


def check_same(settings: dict[str, object], saved: dict[str, object], out: Path) -> None:
    if changed := [name for name, value in settings.items() if value != saved.get(name)]:
        changed = [name for name in changed if name != "text"] or changed  # Others change its rows.
        names = ", ".join(f"--{name.replace('_', '-')} {saved.get(name)}" for name in changed)
        raise InputError(f"The run in {out} has {names}. Go back to that, or choose a new --out.")


def mute_terminal() -> None:
    """Once it has closed, a write to it or to a pipe would raise before the run is saved."""
    with open(os.devnull, "wb") as nowhere:
        for output in 1, 2:
            if not os.path.isfile(output):  # A log still works.
                os.dup2(nowhere.fileno(), output)


@contextlib.contextmanager
def postponed_signals() -> Iterator[list[int]]:
    """Collects signals to stop. In mid-step they would lose the weights, which are donated."""
    caught, kinds = [], [signal.SIGINT, signal.SIGTERM]
    hang_up = getattr(signal, "SIGHUP", None)  # Windows has none.
    if hang_up and signal.getsignal(hang_up) != signal.SIG_IGN:  # Under nohup, the run goes on.
        kinds.append(hang_up)

    def catch(number: int, _: object) -> None:
        caught.append(number)
        if number == hang_up:
            mute_terminal()

    handlers = [signal.signal(kind, catch) for kind in kinds]
    try:
        yield caught
    finally:
        for kind, handler in zip(kinds, handlers, strict=True):
            signal.signal(kind, handler)


def train(
    model: Llama, rows: np.ndarray, held_out: np.ndarray, options: argparse.Namespace
) -> tuple[optax.Params, list[tuple[int, float]]]:
    """The last weights, and the held-out loss at eleven steps."""
    settings = {name: x for name, x in vars(options).items() if name not in FREE_TO_CHANGE}
    settings["text"] = f"<tokens {fingerprint(np.vstack([rows, held_out]).tobytes())}>"
    settings["model"] += f" <config {fingerprint(repr(model).encode())}>"
    keep_one = ocp.CheckpointManagerOptions(max_to_keep=1, enable_async_checkpointing=False)
    manager = ocp.CheckpointManager(
        options.out.resolve() / "checkpoints",
        options=keep_one,
        item_handlers=ocp.StandardCheckpointHandler(),
    )
    if (done := manager.latest_step()) is not None:
        with reading_checkpoint(options.out):
            notes = manager.metadata(done).custom_metadata
            saved, losses = notes["settings"], notes["losses"]
        check_same(settings, saved, options.out)
    if done != options.steps and (options.out / "model").exists():
        raise InputError(f"{options.out / 'model'} would be overwritten. Move it away.")
    # Orbax can do this too, but before the checks, when the folder may be a live run's.
    for killed_save in options.out.glob("checkpoints/*.orbax-checkpoint-tmp*"):
        shutil.rmtree(killed_save)

    init, take_step = compile_step(model, options)
    gigabytes, devices = peak_bytes(take_step) / 1e9, jax.device_count()
    print(f"A step needs {gigabytes:.3g} GB on each of {devices} device(s).", flush=True)

    @jax.jit
    def evaluate(params: optax.Params) -> Array:
        return jax.lax.map(lambda row: model.loss(params, row), held_out[:, None]).mean()

    like = take_step.out_info[:2]
    if done:
        with reading_checkpoint(options.out):
            params, state = manager.restore(done, args=ocp.args.StandardRestore(like))
    else:
        params = llama.load(find_model(options.model, ["model*.safetensors"]), like[0])
        done, state, losses = 0, init(params), [(0, float(evaluate(params)))]
        if not math.isfinite(losses[0][1]):
            raise InputError(f"The weights of {options.model} are damaged: its loss is not finite.")

    steps = trange(done + 1, options.steps + 1, initial=done, total=options.steps, unit="step")
    with manager, steps, postponed_signals() as interrupted:
        for step in steps:
            batch = batch_at(step, rows, options.batch)
            params, state, loss, norm = take_step(params, state, batch)
            if step in np.linspace(0, options.steps, 11, dtype=int):
                losses.append((step, float(evaluate(params))))
            if not np.isfinite([loss, norm, losses[-1][1]]).all():
                raise InputError(
                    f"The run diverged at step {step}. Try a lower --learning-rate, in a new --out."
                )
            steps.set_postfix(loss=float(loss), held_out=losses[-1][1])
            stop = bool(interrupted)
            if stop or step % options.save_every == 0 or step == options.steps:
                notes = {"settings": settings, "losses": losses}
                with saving(options.out):
                    arrays = ocp.args.StandardSave((params, state))
                    manager.save(step, args=arrays, custom_metadata=notes)
            if stop:
                raise KeyboardInterrupt
    return params, losses


def generate(model: Llama, params: optax.Params, prompt: np.ndarray, count: int = 48) -> list[int]:
    """Samples with no cache, which is fast enough for a few lines."""

    @jax.jit
    def sampled(params: optax.Params, tokens: Array, place: int) -> Array:
        logits = model.logits(params, tokens[None])[0, place - 1]
        return tokens.at[place].set(jax.random.categorical(jax.random.key(place), logits / 0.7))

    tokens = np.pad(prompt, (0, count))
    for place in range(len(prompt), len(tokens)):
        # With a long queue of steps, the devices of one CPU can wait for each other for good.
        tokens = sampled(params, tokens, place).block_until_ready()
    return tokens.tolist()


def finetune(options: argparse.Namespace) -> None:
    text = read_text(options.text, options.encoding)
    folder = find_model(options.model, llama.SMALL_FILES)
    model = Llama.from_folder(folder)
    if options.context > model.longest_context:
        raise InputError(f"--context must be at most {model.longest_context}.")
    tokenizer = load_tokenizer(folder, model)
    rows = rows_of(text, tokenizer, options.context)
    rows, held_out = np.split(rows, [-np.clip(len(rows) // 10, 1, options.held_out)])

    params, losses = train(model, rows, held_out, options)

    with saving(options.out):
        if not (options.out / "model").exists():  # It gets that name only once it is whole.
            shutil.rmtree(options.out / "model.partial", ignore_errors=True)
            llama.save(params, folder, options.out / "model.partial")
            (options.out / "model.partial").rename(options.out / "model")
        (options.out / "loss.json").write_text(json.dumps(losses))
        figure = Figure(layout="constrained")
        figure.add_subplot(xlabel="step", ylabel="held-out loss").plot(*np.transpose(losses), "o-")
        figure.savefig(options.out / "loss.png")
    print(f"Held-out loss: {losses[0][1]:.4f} -> {losses[-1][1]:.4f}")
    print(f"The model is in {options.out / 'model'}. It writes:\n")
    print(tokenizer.decode(generate(model, params, held_out[0, :16])))


def parse(arguments: list[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )

    def add(name: str, default: object, meaning: str, **more: object) -> None:
        text = f"{meaning} (default: {default})"
        parser.add_argument(name, default=default, type=type(default), help=text, **more)

    parser.add_argument("--text", type=Path, required=True, help="the file to train on")
    add("--encoding", "utf-8", "of the text, unless it has a byte-order mark")
    add("--model", "HuggingFaceTB/SmolLM2-135M-Instruct", "a name on the model hub, or a folder")
    add("--out", Path("results/finetune"), "for the model, the plot and the checkpoint")
    add("--optimizer", "adamw", "Optax's AdamW, or one of adam_jax", choices=OPTIMIZERS)
    add("--dtype", "bfloat16", "of the weights", choices=["bfloat16", "float32"])
    add("--state-format", "auto", "of adam_jax", choices=FORMATS)
    parser.add_argument("--usual-step", action="store_true", help="hold all gradients at once")
    add("--learning-rate", 5e-5, "at its peak")
    add("--max-norm", 1.0, "of the gradient; 0 turns clipping off, which saves a backward pass")
    add("--steps", 300, "in the whole run")
    add("--batch", 4, "rows in a step")
    add("--context", 128, "tokens in a row")
    add("--held-out", 32, "the most rows to keep from the text's end, to measure the loss")
    add("--save-every", 100, "steps between checkpoints")
    options = parser.parse_args(arguments)

    for name in "learning_rate", "steps", "batch", "context", "held_out", "save_every":
        if not 0 < getattr(options, name) < math.inf:
            parser.error(f"--{name.replace('_', '-')} must be above 0")
    if not webencodings.lookup(options.encoding):
        parser.error("--encoding must be one that browsers know, such as windows-1252 or shift_jis")
    if not options.max_norm >= 0:
        parser.error("--max-norm must be 0 or more")
    if options.state_format == "4bit" and options.optimizer != "factored_adamw":
        parser.error("--state-format 4bit needs --optimizer factored_adamw")
    if options.state_format != "auto" and options.optimizer == "optax":
        parser.error("--optimizer optax has no --state-format")
    if Path(options.model).is_dir():
        options.model = str(Path(options.model).resolve())
    return options


def quiet_libraries() -> None:
    """Their reports of a failure run to hundreds of lines, which would bury ours."""
    for library in "absl", "asyncio", "huggingface_hub":
        logging.getLogger(library).setLevel(logging.CRITICAL)
    # After one of Orbax's writes has failed, each of the others complains from its own thread.
    warnings.filterwarnings("ignore", "coroutine .* was never awaited")
    report = sys.unraisablehook
    sys.unraisablehook = lambda late: "loop is closed" in str(late.exc_value) or report(late)


def main(arguments: list[str] | None = None) -> None:
    quiet_libraries()
    try:
        finetune(parse(arguments))
    except KeyboardInterrupt:
        print("Stopped. The same command carries on from here.", file=sys.stderr)
        sys.exit(130)
    except (InputError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
