"""`factored_adamw`."""

import functools
import pickle
from pathlib import Path

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import adam_jax
from adam_jax.storage.codecs import encode_fixed_point
from benchmarks.llama import Llama
from tests import reference
from tests.core.backward_helpers import usual_step
from tests.helpers import relative_error, run, step, types

FORMATS = ["float32", "16bit", "8bit", "4bit"]
MATRIX = (128, 128)
plain = functools.partial(adam_jax.factored_adamw, weight_decay=0.0)


def gradients(steps, shape=MATRIX, mean=0.3):
    """Each element has a size of its own, so that v is far from a product of rows and columns."""
    random = np.random.default_rng(0)
    return np.float32(random.normal(mean, 1, (steps, *shape)) * random.lognormal(0, 0.7, shape))


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((), None),
        ((300,), None),
        ((80, 256), None),  # Stacked vectors.
        ((256, 80), None),  # The same on axis 1.
        ((128, 130), (-1, -2)),
        ((2, 128, 128), (-1, -2)),
        ((130, 128, 128), (-1, -2)),  # Experts.
        ((128, 80, 128), (-1,)),  # Layers on axis 1, or experts with few rows.
        ((2, 128, 3, 64), (-1,)),  # Stacked attention kernels.
        ((128, 128, 16), None),  # Experts' adapters.
    ],
    ids=str,
)
@pytest.mark.sweep(2)
def test_matches_the_equations(shape, axes):
    grads = gradients(4, shape)
    updates, _, state = run(plain(1.0, 0.8, 0.9, 0.01, state_format="float32"), grads)
    expected = -reference.factored_adam(grads, axes, 0.8, 0.9, 0.01)
    assert relative_error(updates, expected) < 1e-5
    assert isinstance(state[0].v, optax.MaskedNode) == bool(axes)


def test_its_v_is_adafactor_s():
    grads = gradients(5)
    theirs = optax.scale_by_factored_rms(decay_rate=0.9, decay_rate_fn=lambda _, rate: rate)
    ours, expected = run(plain(1.0, b2=0.9), grads)[2][0], run(theirs, grads)[2]
    np.testing.assert_allclose(ours.v_row[:, 0], expected.v_row, rtol=1e-5)
    np.testing.assert_allclose(ours.v_col[0], expected.v_col, rtol=1e-5)


@pytest.mark.parametrize(
    ("state_format", "size", "noise"), [("16bit", 2, 3e-4), ("auto", 1, 0.05), ("4bit", 0.5, 0.35)]
)
@pytest.mark.sweep(5)
def test_a_format_adds_noise_and_no_bias_within_its_limit(
    state_format, size, noise, either_arithmetic
):
    grads, limit = jnp.bfloat16(gradients(60)), 1.0 if state_format == "4bit" else 4.0
    params = {dtype: jnp.full(MATRIX, 1 / 8, dtype) for dtype in ("float32", "bfloat16")}
    tx = adam_jax.chain(plain(1e-3), state_format=state_format)
    updates, _, state = run(tx, {dtype: grads.astype(dtype) for dtype in params}, params)
    exact = -1e-3 * reference.factored_adam(np.float64(grads), (-1, -2), limit=limit)
    assert relative_error(updates["float32"], exact) < noise
    for actual in updates.values():
        assert abs(np.vdot(actual, exact) / np.vdot(exact, exact) - 1) < 0.015
    held = jax.jit(lambda x: x).lower(state).compile().memory_analysis().argument_size_in_bytes
    assert held / (2 * 128 * 128) == pytest.approx(size + 2 * 4 / 128, abs=0.001)


@pytest.mark.parametrize("state_format", ["8bit", "4bit"])
def test_a_steady_gradient_takes_full_steps_and_an_idle_row_comes_to_rest(state_format):
    grads = np.ones((250, *MATRIX), np.float32)
    grads[100:, 0] = 0
    updates = run(plain(1.0, eps=0.0, state_format=state_format), grads)[0]
    np.testing.assert_allclose(updates[:100].mean((1, 2)), -1, rtol=0.02)
    assert not updates[-1, 0].any()


@pytest.mark.parametrize("shape", [MATRIX, (8,)])
@pytest.mark.sweep(3)
def test_extreme_gradients(shape):
    steps = functools.partial(run, plain(1.0, eps=0.0, state_format="4bit"))
    grads = np.full((3, *shape), 1e30, np.float32)
    np.testing.assert_allclose(steps(grads)[0].mean(), -1, rtol=0.1)
    assert not steps(0 * grads)[0].any()
    for bad in np.nan, np.inf:
        grads[1].flat[0] = bad
        updates, _, state = steps(grads)
        assert np.isnan(updates[1].flatten()[0])
        assert np.isnan(state[0].v_col[0, 0] if shape == MATRIX else state[0].v[0])


def test_a_spike_in_one_element_at_most_doubles_the_steps_of_the_others():
    grads = np.random.default_rng(0).standard_normal((60, *MATRIX), np.float32)
    steps = functools.partial(run, plain(1.0, state_format="float32"))
    calm = steps(grads)[0][-1, 1:, 1:]
    grads[10, 0, 0] = 1e6
    assert 1 < np.linalg.norm(steps(grads)[0][-1, 1:, 1:]) / np.linalg.norm(calm) < 2.02


@pytest.mark.parametrize(("state_format", "limit"), [("8bit", 4), ("4bit", 1)])
@pytest.mark.sweep(2)
def test_a_steady_step_is_cut_only_where_it_passes_the_limit_of_m(state_format, limit):
    grads = np.repeat(gradients(1), 80, axis=0)
    n = reference.factored_adam(grads, (-1, -2), b1=0)[-1]
    actual = -run(plain(1.0, state_format=state_format), grads)[0][-30:].mean(0)
    assert relative_error(actual, 0.9 * n.clip(-limit, limit) + 0.1 * n) < 0.15


@pytest.mark.parametrize("dtype", [jnp.int4, jnp.int8, jnp.int16])
def test_fixed_point_rounds_to_a_neighbour_and_is_right_on_average(dtype):
    top, limit = int(jnp.iinfo(dtype).max), 1.0 if dtype == jnp.int4 else 4.0
    roots = np.array([0, 0.1, 0.9, 1, -2.5, 3, top - 0.5, top, 2 * top])
    noise = np.random.default_rng(0).integers(2**32, size=(100_000, 1), dtype=np.uint32)
    values = np.float32(roots * abs(roots) * limit / top**2)
    k, roots = np.float64(encode_fixed_point(values, dtype, noise)), roots.clip(max=top)
    # float32 cannot place the root of a large value more finely than this.
    assert (abs(k - roots) < 1 + 1e-7 * top).all() and not k[:, 0].any()
    errors = (k * abs(k)).mean(0) - roots * abs(roots)
    np.testing.assert_allclose(errors / (2 * abs(roots) + 1), 0, atol=0.005)


def test_an_element_that_its_row_and_column_hide_takes_no_huge_step():
    grads = np.ones((1, *MATRIX), np.float32)
    grads[0, 0], grads[0, :, 0], grads[0, 0, 0] = 0, 0, 1e-3
    np.testing.assert_allclose(run(plain(1.0), grads)[0][0, 0, 0], -1, rtol=1e-4)


def test_decay_masks_and_leaves_that_take_no_step():
    params = {"w": jnp.ones(MATRIX), "b": jnp.ones(3), "cold": jnp.ones(MATRIX), "n": jnp.int32(1)}
    mask = {"w": True, "b": False, "cold": True, "n": True}
    tx = optax.inject_hyperparams(adam_jax.factored_adamw)(0.1, weight_decay=0.5, mask=mask)
    _, state = tx.update(params, tx.init(params), params)
    updates, new = tx.update({**params, "cold": None}, state, params)
    means = [updates[key].mean() for key in ("w", "b", "cold", "n")]
    np.testing.assert_allclose(means, [-0.15, -0.1, 0, 0], atol=0.005)
    for field in "m_8bit", "v_row":
        chex.assert_trees_all_equal(*(optax.tree.get(s, field)["cold"] for s in (state, new)))


def test_what_is_refused():
    tx, table = plain(0.1), jnp.ones(MATRIX)
    with pytest.raises(ValueError, match="cannot update the table by rows"):
        tx.update(table[:2], tx.init(table), table, rows=jnp.arange(2))
    with pytest.raises(TypeError, match="cannot hold complex"):
        tx.init(jnp.ones(2, complex))
    with pytest.raises(ValueError, match='"4bit" is for factored_adamw'):
        adam_jax.adamw(0.1, state_format="4bit")
    with pytest.raises(TypeError, match="differentiate across steps"):
        jax.grad(lambda g: run(tx, g)[1].sum())(jnp.ones((3, 2)))
    with pytest.raises(TypeError, match="True or False"):
        plain(0.1, factored={"w": False})
    whole = plain(0.1, factored=False)
    with pytest.raises(ValueError, match="in another way"):
        whole.update(table, tx.init(table), table)
    with pytest.raises(ValueError, match="in another way"):
        adam_jax.convert_state(tx.init(table), whole.init(table), add=True, drop=True)
    with pytest.raises(ValueError, match="cannot give Adam's"):
        adam_jax.convert_state(tx.init(table), optax.adam(0.1).init(table))
    with pytest.raises(ValueError, match="must be scalars"):
        plain(0.1, b2=np.full(128, 0.99))
    with pytest.raises(ValueError, match="do not match the state"):
        tx.update(table, tx.init(jnp.ones((128, 129))), table)


@pytest.mark.parametrize(
    "make",
    [
        lambda b1: plain(0.1, b1, state_format="4bit"),
        lambda b1: adam_jax.chain(plain(0.1, b1), state_format="4bit"),
        lambda b1: adam_jax.chain(optax.MultiSteps(plain(0.1, b1), 2), state_format="4bit"),
        lambda b1: optax.inject_hyperparams(plain)(0.1, b1, state_format="4bit"),
    ],
)
def test_four_bits_refuse_a_long_average(make):
    make(0.95).init(jnp.ones(3))
    with pytest.raises(ValueError, match="too coarse for b1=0.96"):
        make(0.96).init(jnp.ones(3))


def test_resetting_some_rows_keeps_the_means_of_the_columns():
    tx, rows = plain(0.1), np.arange(128)[:, None] < 4
    _, params, old = run(tx, {"w": gradients(2)})
    new = adam_jax.convert_state(old, tx.init(params), reset=lambda path: "/w" in path and rows)
    for field, kept in ("m_8bit", ~rows), ("v_row", ~rows), ("v_col", True):
        np.testing.assert_array_equal(
            getattr(new[0], field)["w"], getattr(old[0], field)["w"] * kept
        )


@pytest.mark.parametrize(("gradient", "weight"), [("float64", "float32"), ("float32", "float64")])
@pytest.mark.sweep(2)
def test_a_huge_gradient_of_another_width_than_the_weight(gradient, weight, x64):
    grads, params = np.full((3, 1), 1e25, gradient), jnp.zeros(1, weight)
    np.testing.assert_allclose(run(plain(1.0, state_format="float32"), grads, params)[0], -1, 1e-4)


def test_vmap_gives_each_run_its_own_result():
    def last(b2, grads):
        return run(plain(0.1, b2=b2, state_format="4bit"), grads)[1]

    b2, grads = jnp.array([0.9, 0.99]), gradients(6).reshape(2, 3, *MATRIX)
    assert relative_error(jax.vmap(last)(b2, grads), np.stack([*map(last, b2, grads)])) < 0.01


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.sweep(3)
def test_statistics_are_sharded_like_their_axes(kind):
    mesh = jax.make_mesh((2, 4), ("x", "y"), (kind, kind), devices=jax.devices("cpu"))
    tx, grads = plain(0.1, state_format="4bit"), gradients(1)[0]
    expected = step(tx, grads, tx.init(grads), grads)[0]
    with jax.set_mesh(mesh):
        params = jax.device_put(grads, P("x", "y"))
        first = jax.jit(tx.init)(params)
        new, second = jax.jit(functools.partial(step, tx))(params, first, params)
    for state, *_ in first, second:
        for array, spec in (
            (state.m_4bit, P("x", "y")),
            (state.v_row, P("x")),
            (state.v_col, P(None, "y")),
        ):
            assert array.sharding.is_equivalent_to(NamedSharding(mesh, spec), 2)
    np.testing.assert_allclose(new, expected, atol=1e-6)


def test_linen_s_annotations_reach_only_arrays_of_the_weight_s_shape():
    params = {
        "w": nn.Partitioned(jnp.ones(MATRIX), ("x", "y")),
        "b": nn.Partitioned(jnp.ones(8), ("y",)),
    }
    tx = plain(0.1)
    new, state = step(tx, params, tx.init(params), params)
    specs = nn.get_partition_spec(state)[0]
    assert (specs.m_8bit["w"], specs.v["b"], specs.v_row["w"]) == (P("x", "y"), P("y"), P())
    np.testing.assert_allclose(new["w"].value, 0.9, rtol=1e-5)
    marked = optax.tree.map_params(tx, lambda _: "weight", state, transform_non_params=lambda _: "")
    assert (marked[0].m_8bit["w"].value, marked[0].v_row) == ("weight", "")


def test_nnx(nnx):
    layer = nnx.Linear(128, 128, rngs=nnx.Rngs(0))
    optimizer, before = (
        nnx.Optimizer(layer, plain(0.1, state_format="4bit"), wrt=nnx.Param),
        layer.kernel[...],
    )

    @nnx.jit
    def train(layer, optimizer):
        optimizer.update(layer, nnx.grad(lambda layer: layer(jnp.ones(128)).sum())(layer))

    for _ in range(2):
        train(layer, optimizer)
    np.testing.assert_allclose((layer.kernel[...] - before).mean(), -0.2, rtol=0.01)


@pytest.mark.parametrize(("state_format", "error"), [("4bit", 0.02), ("float32", 1e-3)])
@pytest.mark.sweep(2)
def test_inside_the_backward_pass(state_format, error):
    model, tx = Llama(2, 128, 128, 2, 16), plain(0.01, eps=1e-4, state_format=state_format)
    params, tokens = model.init("float32", jax.random.key(0)), np.arange(9)[None]
    actual, expected = (
        jax.jit(make(model.loss, tx, max_norm=0.1))(params, tx.init(params), tokens)
        for make in (adam_jax.step_in_backward, usual_step)
    )
    if state_format == "float32":
        chex.assert_trees_all_close(actual, expected, rtol=1e-3, atol=1e-5)
    for a, b in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.linalg.norm(np.float64(a) - np.float64(b)) <= error * np.linalg.norm(
            np.float64(b)
        )


def test_checkpoints_resume_with_the_same_bits(tmp_path):
    tx, grads = plain(0.1, state_format="4bit"), {"w": gradients(6), "b": gradients(6, (3,))}
    early, late = ({key: g[part] for key, g in grads.items()} for part in (slice(3), slice(3, 6)))
    (_, params, state), target = run(tx, early), tx.init(jax.tree.map(lambda g: g[0], grads))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", state)
        checkpointer.wait_until_finished()
        restored = [checkpointer.restore(tmp_path / "state", target)]
        restored.append(adam_jax.convert_state(checkpointer.restore(tmp_path / "state"), target))
    restored.append(serialization.from_bytes(target, serialization.to_bytes(state)))
    restored.append(pickle.loads(pickle.dumps(state)))
    for each in restored:
        chex.assert_trees_all_equal(run(tx, late, params, each)[1:], run(tx, grads)[1:])
    with pytest.raises(ValueError, match="match"):
        serialization.from_bytes(plain(0.1).init(params), serialization.to_bytes(state))


@pytest.mark.parametrize(("source", "tolerance"), [("float32", 0.02), ("8bit", 0.1)])
@pytest.mark.sweep(3)
def test_it_takes_over_from_adamw_early_in_a_run(source, tolerance):
    """Adam's v is a product here, and has a large bias, so that the next step must be Adam's."""
    random = np.random.default_rng(0)
    sizes = random.uniform(0.5, 1.5, (128, 1)) * random.uniform(0.5, 1.5, 128)
    grads = {"w": np.float32(random.choice([-1, 1], (21, *MATRIX)) * sizes)}
    grads["b"], rate = grads["w"][:, 0], optax.linear_schedule(1.0, 0.0, 40)
    adamw, tx = adam_jax.adamw(rate, state_format=source), adam_jax.factored_adamw(rate)
    _, params, state = run(adamw, jax.tree.map(lambda g: g[:20], grads))
    converted, last = (
        adam_jax.convert_state(state, tx.init(params)),
        jax.tree.map(lambda g: g[20], grads),
    )
    assert types(converted) == types(tx.init(params))
    actual, expected = tx.update(last, converted, params)[0], adamw.update(last, state, params)[0]
    assert all(relative_error(actual[key], expected[key]) < tolerance for key in grads)
    with pytest.raises(ValueError, match="needs b2"):
        adam_jax.convert_state(state, jax.eval_shape(tx.init, params))
    with pytest.raises(ValueError, match="different optimizers"):
        adam_jax.convert_state(optax.adabelief(rate).init(params), tx.init(params))


@pytest.mark.parametrize(
    ("state_format", "unit"), [("16bit", 4 / 32767**2), ("8bit", 4 / 127**2), ("4bit", 1 / 49)]
)
def test_saved_checkpoints_keep_their_meaning(state_format, unit):
    """The file holds each format's state after the same five steps."""
    params = {"w": jnp.ones(MATRIX), "b": jnp.ones(3)}
    like = {name: plain(0.1, state_format=name).init(params) for name in FORMATS}
    contents = (Path(__file__).parent / "checkpoints" / "factored.msgpack").read_bytes()
    saved = serialization.from_bytes(like, contents)
    converted = adam_jax.convert_state(saved[state_format], like["float32"])[0]
    k = np.float64(saved[state_format][0][1]["w"])
    np.testing.assert_allclose(converted.m["w"], k * abs(k) * unit, rtol=1e-6)
    # Five roundings at a spacing of 0.13 put an error of 0.1 on values of about 0.23.
    assert relative_error(converted.m["w"], saved["float32"][0].m["w"]) < 0.5
    chex.assert_trees_all_equal(converted._replace(m=0), saved["float32"][0]._replace(m=0))


@pytest.mark.parametrize("other", [plain(1.0, state_format="16bit"), optax.adam(1.0)])
@pytest.mark.parametrize("first", [plain(1.0, state_format="float32"), optax.adam(1.0)])
@pytest.mark.sweep(3)
def test_each_weight_keeps_its_moments_when_groups_are_added(first, other):
    grads = {"w": np.ones((20, *MATRIX), "f"), "b": np.ones((20, 3), "f")}
    _, params, state = run(first, grads)
    tx = optax.partition({"a": plain(1.0), "b": other}, {"w": "a", "b": "b"})
    if hasattr(state[0], "v_rate") and hasattr(other.init(params)[0], "mu"):
        with pytest.raises(ValueError, match="differ in format alone"):
            adam_jax.convert_state(state, tx.init(params))
        return
    with jax.numpy_dtype_promotion("strict"):
        like = tx.init(params)
    updates, _ = tx.update(
        optax.tree.zeros_like(params), adam_jax.convert_state(state, like), params
    )
    coasting = -0.9 * (1 - 0.9**20) / (1 - 0.9**21)
    np.testing.assert_allclose([update.mean() for update in updates.values()], coasting, rtol=0.03)


@pytest.mark.parametrize(("eps", "size"), [(1e-3, 1e-5), (1e-15, 1e-10)])
@pytest.mark.sweep(2)
def test_it_takes_over_from_an_adam_whose_eps_is_not_the_default(eps, size):
    grads = np.full((31, 3), size, np.float32)
    adam, tx = optax.adam(1.0, eps=eps), plain(1.0, eps=eps, state_format="float32")
    _, params, state = run(adam, grads[:30])
    update, _ = tx.update(grads[30], adam_jax.convert_state(state, tx.init(params)), params)
    np.testing.assert_allclose(update, -size / (size + eps), rtol=0.01)


@pytest.mark.parametrize("setting", [{"b2": 0.95}, {"eps": 0.95}])
def test_an_injected_setting_must_be_the_one_that_the_run_has(setting):
    old = optax.inject_hyperparams(optax.adamw)(0.1, **setting).init(jnp.ones(3))
    like = optax.inject_hyperparams(adam_jax.factored_adamw)(0.1).init(jnp.ones(3))
    with pytest.raises(ValueError, match=f"{[*setting][0]} is 0.95"):
        adam_jax.convert_state(old, like, drop=True)
