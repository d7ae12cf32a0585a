"""examples/finetune.py, on a tiny model. The tests have eight devices."""

import errno
import functools
import http.server
import json
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import chex
import finetune
import huggingface_hub
import jax
import jax.numpy as jnp
import llama
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import safetensors
import tokenizers

import adam_jax
from tests.project.tiny_llama import TEXT, WORDS, loaded, write_model


@pytest.fixture
def arguments(tmp_path):
    (tmp_path / "text").write_text(TEXT, encoding="utf-8")
    paths = {"model": write_model(tmp_path / "base"), "text": "text", "out": "out"}
    numbers = {"steps": 20, "save-every": 10, "batch": 8, "context": 8, "learning-rate": 0.03}
    options = numbers | {name: tmp_path / path for name, path in paths.items()}
    return [f"--{name}={value}" for name, value in options.items()]


def checkpoints(tmp_path):
    return sorted(path.name for path in (tmp_path / "out/checkpoints").iterdir())


def refusal(arguments):
    with pytest.raises(SystemExit) as stopped:
        finetune.main(arguments)
    assert "\n" not in stopped.value.code
    return stopped.value.code


@pytest.mark.slow
@pytest.mark.parametrize(
    "choice",
    [
        "--optimizer factored_adamw --state-format 4bit",
        "--optimizer optax --dtype float32 --usual-step",
    ],
)
def test_it_learns_resumes_after_ctrl_c_and_writes_the_model(
    choice, arguments, tmp_path, monkeypatch, capsys
):
    arguments += choice.split()
    finetune.main([*arguments, "--out", str(tmp_path / "whole")])
    output = capsys.readouterr().out
    assert "GB on each of 8 device(s)" in output and " ".join(WORDS * 3) in output
    batch_at, seen = finetune.batch_at, []

    def interrupted_once(step, *rest):
        seen.append(step)
        if len(seen) == 13:
            signal.raise_signal(signal.SIGINT)
        return batch_at(step, *rest)

    monkeypatch.setattr(finetune, "batch_at", interrupted_once)
    with pytest.raises(SystemExit, match="130"):
        finetune.main(arguments)
    assert re.search("has --learning-rate 0.03\\.", refusal([*arguments, "--learning-rate", "1"]))
    assert "has --held-out 32." in refusal([*arguments, "--held-out=2"])
    (tmp_path / "other").write_text(TEXT[4:], encoding="utf-8")
    assert "has --text <" in refusal([*arguments, "--text", str(tmp_path / "other")])
    write_model(tmp_path / "base", rope_theta=9.0)
    assert "has --model" in refusal(arguments)
    write_model(tmp_path / "base")
    (tmp_path / "moved").write_text(TEXT, encoding="utf-16")
    finetune.main([*arguments, "--save-every", "7", "--text", str(tmp_path / "moved")])
    assert seen == list(range(1, 21))

    for file in (tmp_path / "whole").glob("**/*"):
        if file.is_file() and "checkpoints" not in file.parts:
            resumed = tmp_path / "out" / file.relative_to(tmp_path / "whole")
            assert file.read_bytes() == resumed.read_bytes(), file
    model, params = loaded(tmp_path / "out/model")
    assert model.loss(params, np.arange(9)[None] % 7 + 1) < 0.1
    assert (tmp_path / "out/loss.png").exists()


@pytest.mark.slow
def test_a_copy_runs_outside_the_project_and_never_rewrites_its_model(arguments, tmp_path):
    for module in finetune, llama:
        with open(module.__file__, encoding="utf-8") as file:
            source = file.read()
        assert not re.search(r"(from|import) adam_jax\.", source)
        (tmp_path / f"{module.__name__}.py").write_text(source, encoding="utf-8")
    command = [sys.executable, "finetune.py", *arguments]
    subprocess.run(command, cwd=tmp_path, check=True)
    losses = json.loads((tmp_path / "out/loss.json").read_text())
    assert losses[-1][1] < losses[0][1] / 10

    (tmp_path / "out/model/config.json").write_text("edited")
    subprocess.run(command, cwd=tmp_path, check=True)
    assert (tmp_path / "out/model/config.json").read_text() == "edited"

    # On one device, some arrays are too large for Orbax to keep in its index.
    for file in tmp_path.glob("out/checkpoints/*/default/ocdbt.process_0/d/*"):
        file.unlink()
    errors = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stderr
    assert "checkpoints is damaged" in errors


@pytest.mark.slow
def test_both_steps_clip_and_decay_alike_and_spare_the_norms(arguments, tmp_path):
    model, params = loaded(tmp_path / "base")
    params = jax.tree.map(jnp.float32, params)
    # A model whose embedding is zeros has no gradient in its layers, so only decay moves them.
    idle = params | {"embed": 0 * params["embed"]}
    ends = []
    for choice in [], ["--usual-step"]:
        init, step = finetune.make_step(
            model, finetune.parse([*arguments, "--steps", "5", *choice])
        )
        step, rows = jax.jit(step), np.arange(9)[None]
        ends.append(step(params, init(params), rows))
        new = step(idle, init(idle), rows)[0]
        np.testing.assert_array_equal(new["mlp_norm"], idle["mlp_norm"])
        np.testing.assert_allclose(new["up"], idle["up"] * (1 - 0.03 * 0.1), rtol=1e-6)
    assert ends[0][-1] > 1
    for a, b in zip(*map(jax.tree.leaves, ends), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    ("encoding", "option"),
    [("utf-8", "utf-8"), ("utf-8-sig", "cp1252"), ("utf-16", "utf-8"), ("cp1250", "windows-1250")],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_text_gives_the_same_tokens_however_it_was_saved(encoding, option, newline, tmp_path):
    (tmp_path / "text").write_text(TEXT, encoding=encoding, newline=newline)
    tokenizer = finetune.load_tokenizer(write_model(tmp_path), llama.Llama.from_folder(tmp_path))
    rows = finetune.rows_of(finetune.read_text(tmp_path / "text", option), tokenizer, 6)
    np.testing.assert_array_equal(rows, [range(1, 8)] * 60)


def test_the_encoding_is_an_option(arguments, tmp_path, capsys):
    (tmp_path / "text").write_text("one café", encoding="utf-16-be")
    assert "has 2 tokens" in refusal([*arguments, "--encoding=utf-16be"])
    with pytest.raises(SystemExit):
        finetune.parse([*arguments, "--encoding=klingon"])
    assert "--encoding must be" in capsys.readouterr().err


@pytest.mark.slow
def test_a_checkpoint_of_version_0_3_0_resumes(arguments, tmp_path):
    """Its notes have only these settings, and its text may have been in Windows-1252."""
    finetune.main([*arguments, "--steps=1"])
    notes = json.loads((tmp_path / "out/checkpoints/1/_CHECKPOINT_METADATA").read_text())
    assert notes["custom_metadata"]["settings"].keys() == {
        *("text", "model", "optimizer", "dtype", "state_format", "learning_rate", "max_norm"),
        *("steps", "batch", "context", "held_out"),
    }
    (tmp_path / "text").write_text(TEXT, encoding="cp1252")
    finetune.main([*arguments, "--steps=1", "--encoding=windows-1252"])


@pytest.mark.parametrize("start", [[9], []])
def test_each_row_begins_with_the_start_token(start, tmp_path):
    settings = tokenizers.Tokenizer.from_file(path := write_model(tmp_path) / "tokenizer.json")
    template = [*({"ids": [token]} for token in start), {"seq": "A"}, {"ids": [9]}]
    settings.post_processor = tokenizers.processors.TemplateProcessing(template)
    settings.save(path)
    tokenizer = finetune.load_tokenizer(tmp_path, llama.Llama.from_folder(tmp_path))
    rows = finetune.rows_of(TEXT, tokenizer, 6 + len(start))
    np.testing.assert_array_equal(rows, [[*start, *range(1, 8)]] * 60)


@pytest.mark.parametrize(
    ("file", "contents", "message"),
    [
        ("text", b"one two", "has 2 tokens"),
        ("text", b"", "is empty"),
        ("text", "one two".encode("utf-16-le"), "--encoding"),
        ("text", "one two".encode("utf-32"), "--encoding"),
        ("text", "one two".encode("utf-16")[:-1], "broken character"),
        ("text", "one two three four five six é".encode()[:-1], "broken character"),
        ("text", "one two Łódź".encode("cp1250"), "--encoding"),
        ("text", "one two café".encode("cp1252"), "near byte 11"),
        ("base/config.json", b"{", "config.json is damaged"),
        ("base/tokenizer.json", b"{", "tokenizer.json is missing or damaged"),
        ("out/checkpoints/0/mine", b"", "damaged, or another program's"),
        ("out/model/mine", b"", "would be overwritten"),
    ],
)
def test_a_file_that_cannot_be_used(file, contents, message, arguments, tmp_path):
    (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / file).write_bytes(contents)
    assert message in refusal(arguments)


@pytest.mark.slow
@pytest.mark.parametrize("max_norm", [0, 1])
def test_a_run_that_diverges_keeps_its_last_checkpoint(max_norm, arguments, tmp_path):
    arguments += ["--learning-rate=1e30", "--save-every=1", f"--max-norm={max_norm}"]
    step = int(re.search(r"diverged at step (\d+)", refusal(arguments))[1])
    assert checkpoints(tmp_path) == [str(step - 1)]
    params, _ = ocp.StandardCheckpointer().restore(tmp_path / f"out/checkpoints/{step - 1}/default")
    chex.assert_tree_all_finite(params)


@pytest.mark.parametrize("choice", ["", "--usual-step", "--max-norm=0", "--optimizer=optax"])
def test_the_state_has_the_layout_of_version_0_3_0(choice, arguments, tmp_path):
    model, options = llama.Llama.from_folder(tmp_path / "base"), [*arguments, *choice.split()]
    library, params = optax if "optax" in choice else adam_jax, model.shapes("bfloat16")
    then = library.chain(optax.identity(), library.adamw(lambda _: 1.0, mask=lambda _: True))
    init, _ = finetune.make_step(model, finetune.parse(options))
    assert jax.eval_shape(init, params) == jax.eval_shape(then.init, params)


@pytest.mark.slow
def test_a_long_sample_does_not_deadlock_the_devices(tmp_path):
    model = llama.Llama.from_folder(write_model(tmp_path))
    params = llama.load(tmp_path, jax.tree.map(finetune.sharded, model.shapes("float32")))
    tokens = finetune.generate(model, params, np.arange(9), count=400)
    assert tokens[:9] == list(range(9)) and len(tokens) == 409


def test_a_sliding_window_limits_the_context(arguments, tmp_path):
    write_model(tmp_path / "base", model_type="mistral", sliding_window=7)
    assert "--context must be at most 7" in refusal(arguments)


def test_a_wrong_model_name(arguments, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    for name in "no/such-model", "no/such/folder":
        assert f"{name} is not a folder" in refusal([*arguments, "--model", name])


@pytest.mark.parametrize("name", ["chats.jsonl", "CHATS.JSON", "chats.ndjson"])
def test_json_is_not_taken_for_text(name, arguments, tmp_path):
    (tmp_path / name).write_text('{"messages": [{"role": "user", "content": "one two"}]}\n')
    assert "takes plain text" in refusal([*arguments, f"--text={tmp_path / name}"])


@pytest.fixture
def dropping_hub(tmp_path, monkeypatch):
    """A hub on this computer, which has one file and hangs up before it sends any of it."""

    class Hub(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self, size=100):
            self.send_response(200)
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", "b" * 40)
            self.send_header("Content-Length", str(size))
            self.end_headers()

        def do_GET(self):
            if "/api/" not in self.path:
                return self.do_HEAD()
            file = {"type": "file", "path": "config.json", "size": 100, "oid": "b" * 40}
            answer = [file] if "/tree/" in self.path else {"id": "my/model", "sha": "a" * 40}
            self.do_HEAD(len(body := json.dumps(answer).encode()))
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        download = functools.partial(
            huggingface_hub.snapshot_download,
            endpoint=f"http://127.0.0.1:{server.server_port}",
            cache_dir=tmp_path / "cache",
            token=False,
        )
        monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr("time.sleep", lambda _: None)
        yield
        server.shutdown()


def test_a_dropped_download(arguments, dropping_hub, caplog):
    message = refusal([*arguments, "--model=my/model"])
    assert "RemoteProtocolError" in message and "your connection" in message
    assert not caplog.records


def test_a_download_that_fills_the_disk(arguments, dropping_hub, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("huggingface_hub.file_download.http_get", full)
    assert "Free some space" in refusal([*arguments, "--model=my/model"])


@pytest.mark.slow
def test_what_a_killed_save_left_is_removed(arguments, tmp_path):
    finetune.main(arguments)
    (tmp_path / "out/model").rename(tmp_path / "out/model.partial")
    (tmp_path / "out/model.partial/.tmp1234").touch()
    (tmp_path / "out/checkpoints/13.orbax-checkpoint-tmp/default").mkdir(parents=True)
    refusal([*arguments, "--steps=5"])  # The folder may be that of a run that is saving now.
    assert len(checkpoints(tmp_path)) == 2
    finetune.main(arguments)
    assert checkpoints(tmp_path) == ["20"] and not list(tmp_path.glob("out/*/.tmp*"))


# This runs the example, and one more statement before the thirteenth step.
DISTURBED = """
import os, resource, signal, sys
import finetune

def disturbed(step, *rest, batch_at=finetune.batch_at):
    if step == 13:
        {}
    return batch_at(step, *rest)

signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may run under nohup.
finetune.batch_at = disturbed
finetune.main()
"""


def run_disturbed(statement, arguments, **options):
    command = [sys.executable, "-c", DISTURBED.format(statement), *arguments]
    return subprocess.run(command, cwd=Path(finetune.__file__).parent, text=True, **options)


@pytest.mark.slow
def test_a_full_disk_keeps_the_last_checkpoint(arguments, tmp_path):
    limit = "resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))"
    errors = run_disturbed(limit, arguments, capture_output=True).stderr
    (line,) = [line for line in errors.splitlines() if line and "/20 [" not in line]
    assert "File too large" in line and "Free some space" in line and len(line) < 300
    assert checkpoints(tmp_path)[0] == "10"
    finetune.main(arguments)
    assert checkpoints(tmp_path) == ["20"]


@pytest.mark.slow
def test_a_disk_that_is_too_full_for_the_model(arguments, tmp_path, monkeypatch):
    def full(*_, **__):
        raise safetensors.SafetensorError("I/O error: No space left on device (os error 28)")

    monkeypatch.setattr("safetensors.numpy.save_file", full)
    assert "No space left on device" in refusal(arguments)
    assert checkpoints(tmp_path) == ["20"] and not (tmp_path / "out/model").exists()


@pytest.mark.slow
def test_a_closed_terminal_saves_the_run(arguments, tmp_path):
    # As under `| tee`, both outputs are pipes that nobody reads any more.
    gone = "r, w = os.pipe(); os.close(r); os.dup2(w, 1); os.dup2(w, 2)"
    hang_up = f"{gone}; signal.raise_signal(signal.SIGHUP)"
    assert run_disturbed(hang_up, arguments).returncode == 130
    assert checkpoints(tmp_path) == ["13"]


def test_nohup_still_ignores_a_closed_terminal():
    before = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with finetune.postponed_signals() as caught:
            signal.raise_signal(signal.SIGHUP)
        assert not caught
    finally:
        signal.signal(signal.SIGHUP, before)
