"""`value_and_row_grad` against `jax.value_and_grad`."""

import re
from pathlib import Path

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import adam_jax
from adam_jax import value_and_row_grad

WEIGHTS = jnp.asarray(np.random.default_rng(1).uniform(1, 3, (12, 4)), "float32")
IDS = np.int32([5, 0, 5, 11, 2, 7, 2, 5])


def score(values):
    """Gives each element a gradient of its own."""
    values = values.astype("float32")
    return jnp.sum(
        jnp.sin(values) * np.linspace(1, 2, values.size, dtype="f").reshape(values.shape)
    )


def lookup(table, ids=IDS):
    return score(table[ids])


def as_dense(gradient, rows, size):
    if rows is None:
        return gradient
    gradient, rows = np.asarray(gradient), np.asarray(rows)
    read = rows != -1
    assert len(rows) not in (1, size)
    assert len(set(rows[read])) == read.sum() and (rows >= -1).all()
    np.testing.assert_array_equal((gradient != 0).reshape(len(rows), -1).any(1), read)
    dense = np.zeros((size, *gradient.shape[1:]), gradient.dtype)
    dense[rows[read]] = gradient[read]
    return dense


def assert_agrees(loss, table=WEIGHTS, *args, by_rows=True, wrap=lambda f: f, **options):
    value, gradient, rows = wrap(value_and_row_grad(loss, **options))(table, *args)
    expected_value, expected = wrap(jax.value_and_grad(loss))(table, *args)
    assert (rows is not None, gradient.dtype) == (by_rows, expected.dtype)
    np.testing.assert_allclose(value, expected_value, rtol=1e-5)
    np.testing.assert_allclose(
        np.complex128(as_dense(gradient, rows, len(table))), np.complex128(expected), 1e-5, 1e-6
    )


@pytest.mark.parametrize("mode", ["clip", "fill", "promise_in_bounds"])
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "uint32", "int64", "uint64"])
@pytest.mark.sweep(5)
def test_every_type_of_index_in_every_mode(dtype, mode, x64):
    limits = np.iinfo(dtype)
    ids = [3, 100, 3, 5000, 60_000, 70_000, 2**32 + 3, -1, -7, limits.min, limits.max]
    ids = np.array([i for i in ids if limits.min <= i <= limits.max], dtype)
    axes = lax.GatherDimensionNumbers((1,), (0,), (0,))

    def loss(table, ids):
        return score(lax.gather(table, ids[:, None], axes, (1, 2), mode=mode, fill_value=0))

    assert_agrees(loss, jnp.ones((70_000, 2), "float32"), ids, wrap=jax.jit)


def test_narrow_ids_in_a_long_table():
    def loss(table):
        return jnp.take(table, np.uint16([5000, 60_000]), axis=0, mode="clip").sum()

    assert value_and_row_grad(loss)(jnp.ones((70_000, 2)))[2].tolist() == [5000, 60_000]


@pytest.mark.parametrize(("dtype", "start"), [("uint8", 200), ("int8", 100), ("uint32", 2**32 - 1)])
def test_a_dynamic_slice_at_any_type_of_index(dtype, start):
    def loss(table, start):
        return score(lax.dynamic_slice_in_dim(table, start, 1, allow_negative_indices=False))

    # With a narrow index, XLA reads the right row but sends `jax.grad`'s result to another.
    table = jnp.ones((300, 2))
    _, grads, rows = value_and_row_grad(loss)(table, jnp.asarray(np.array(start, dtype)))
    np.testing.assert_allclose(as_dense(grads, rows, 300), jax.grad(loss)(table, min(start, 299)))


@jax.custom_vjp
def reversed_gradient(x):
    return x


reversed_gradient.defvjp(lambda x: (x, None), lambda _, g: (-g,))


@jax.custom_jvp
def rounded(x):
    return jnp.round(x)


rounded.defjvp(lambda x, t: (rounded(*x), 2 * t[0]))


def with_a_closure(table):
    values = table[IDS]
    scale = lax.stop_gradient(values).mean()
    scaled = jax.custom_vjp(lambda x: x)
    scaled.defvjp(lambda x: (x, None), lambda _, g: (g * scale,))
    return score(scaled(values))


def with_two_starts(table):
    axes = lax.GatherDimensionNumbers((1,), (0,), (0, 1))
    starts = np.int32([[3, 0], [4, 1]])
    return score(lax.gather(table, starts, axes, (1, 4), mode="fill", fill_value=0))


def with_rows_first(table):
    axes = lax.GatherDimensionNumbers((0,), (0,), (0,))
    return score(lax.gather(table, IDS.reshape(2, 4, 1), axes, (1, 4)))


OUTSIDE = np.int32([-1, -12, -13, 11, 12, 99])
BY_ROWS = {
    "outside": lambda t: score(t[OUTSIDE]),
    "clip": lambda t: score(t.at[OUTSIDE].get(mode="clip")),
    "fill": lambda t: score(jnp.take(t, OUTSIDE, axis=0, fill_value=1)),
    "wrap": lambda t: score(jnp.take(t, OUTSIDE, axis=0, mode="wrap")),
    "two starts": with_two_starts,
    "rows first": with_rows_first,
    "slices": lambda t: sum(score(lax.dynamic_index_in_dim(t, jnp.int32(i))) for i in (-2, 99)),
    "slices in vmap": lambda t: score(jax.vmap(lambda i: lax.dynamic_index_in_dim(t, i))(OUTSIDE)),
    "two types of id": lambda t: lookup(t, np.uint32([1, 2])) + lookup(t, np.int8([-1, 2])),
    "nested jit": lambda t: jax.jit(lambda t: jax.jit(lookup)(t) * lookup(t, IDS[:2]))(t),
    "cast in jit": lambda t: lookup(jax.jit(lambda t: t.astype("float16"))(t), np.arange(3)),
    "cast and back": lambda t: lookup(t.astype("float8_e4m3fn").astype("float32")),
    "cast to integers": lambda t: lookup(t.astype("int32")),
    "integers as ids": lambda t: lookup(t, t.astype("int32")[IDS]),
    "stopped rows": lambda t: score(lax.stop_gradient(t[IDS])),
    "stopped table": lambda t: lookup(lax.stop_gradient(t)) * lookup(t, IDS[:2]),
    "custom_vjp after": lambda t: score(reversed_gradient(t[IDS])),
    "custom_vjp with a closure": with_a_closure,
    "custom_jvp after": lambda t: score(rounded(t[IDS])),
    "checkpoint after": lambda t: jax.checkpoint(score)(t[IDS]),
    "scan after": lambda t: lax.scan(lambda c, x: (c / 2 + score(x), None), 0.0, t[IDS])[0],
    "cond after": lambda t: lax.cond(t[IDS].sum() > 0, score, jnp.sum, t[IDS]),
    "zeros of the table's shape": lambda t: score(jnp.zeros_like(t).at[IDS].add(t[IDS])),
    "one id": lambda t: lookup(t, IDS[:1]),
    "as many ids as rows": lambda t: lookup(t, np.arange(12)[::-1]),
    "gradients that cancel": lambda t: t[IDS].sum() - t[IDS[:4]].sum(),
    "NaN": lambda t: jnp.sqrt(-t[IDS]).sum(),
}
DENSE = {
    "custom_vjp": lambda t: lookup(reversed_gradient(t)),
    "custom_jvp": lambda t: lookup(rounded(t)),
    "checkpoint": jax.checkpoint(lookup),
    "scan": lambda t: lax.scan(lambda c, i: (c + score(t[i]), None), 0.0, IDS)[0],
    "cond": lambda t: lax.cond(t[IDS].sum() > 0, lookup, lambda _: 0.0, t),
    "penalty": lambda t: lookup(t) + score(t),
    "columns": lambda t: score(t[:, IDS % 4]),
    "parts of rows": lambda t: score(t[IDS, :2]),
    "two rows at once": lambda t: score(lax.dynamic_slice_in_dim(t, jnp.int32(3), 2)),
}


@pytest.mark.parametrize("name", BY_ROWS)
@pytest.mark.sweep(5)
def test_losses_that_only_look_up_rows(name):
    assert_agrees(BY_ROWS[name], wrap=jax.jit)


@pytest.mark.parametrize("name", ["nested jit", "custom_vjp with a closure", "stopped rows"])
def test_without_jit(name):
    assert_agrees(BY_ROWS[name])


@pytest.mark.parametrize("name", DENSE)
def test_other_losses_stay_dense_or_are_refused(name):
    assert_agrees(DENSE[name], by_rows=False, wrap=jax.jit)
    with pytest.raises(ValueError, match="params has no row gradient.*Leave it out of `tables`"):
        jax.eval_shape(value_and_row_grad(DENSE[name], tables=True), WEIGHTS)


@pytest.mark.parametrize("shape", [(12,), (12, 1), (12, 2, 3), (2, 4), (1, 4)])
def test_tables_of_other_shapes(shape):
    assert_agrees(lambda t: lookup(t, IDS[:2] % len(t)), jnp.ones(shape), wrap=jax.jit)


def test_tables_of_other_types():
    assert_agrees(lambda t: score(abs(t[IDS])), WEIGHTS * (1 + 2j), wrap=jax.jit)
    assert_agrees(lambda t: lookup(t.astype("float32")), jnp.bfloat16(WEIGHTS), wrap=jax.jit)


def test_a_frozen_layer_stays_dense_unless_it_is_named():
    def loss(kernel):
        return score(lax.stop_gradient(kernel) @ np.ones(4))

    assert_agrees(loss, by_rows=False)
    assert_agrees(loss, tables=True)


def test_a_long_sum_of_lookups_can_turn_out_dense():
    def loss(params):
        rows = sum(params["long"][IDS].sum() for _ in range(400))
        return rows + lookup(params["short"])

    params, tables = {"long": WEIGHTS, "short": WEIGHTS}, {"long": False, "short": True}
    _, grads, _ = value_and_row_grad(loss, tables=tables)(params)
    np.testing.assert_array_equal(grads["long"][:, 0], 400 * np.bincount(IDS))


def embedded(table, ids):
    return nn.Embed(12, 4, dtype=jnp.bfloat16).apply({"params": {"embedding": table}}, ids).sum()


@pytest.mark.parametrize("tables", [None, True])
@pytest.mark.parametrize(
    ("loss", "ids"),
    [
        (lookup, IDS[:0]),
        (embedded, IDS[:0]),
        (lambda table, ids: jax.vmap(lambda i: table[i])(ids).sum(), IDS[:0]),
        (lambda table, ids: score(table[ids] * (ids != 0)[:, None]), 0 * IDS),
        (lambda table, ids: 1.0, IDS),
    ],
    ids=["empty", "empty in Linen", "empty in vmap", "masked", "unused"],
)
def test_a_batch_that_reads_nothing_moves_nothing(loss, ids, tables):
    tx = adam_jax.adamw(0.1, weight_decay=0.1)
    _, state = tx.update(WEIGHTS, tx.init(WEIGHTS), WEIGHTS)
    _, grads, rows = value_and_row_grad(loss, tables=tables)(WEIGHTS, ids)
    updates, after = tx.update(grads, state, WEIGHTS, rows=rows)
    assert set(rows.tolist()) == {-1} and not updates.any()
    chex.assert_trees_all_equal(adam_jax.read_moments(after), adam_jax.read_moments(state))


def test_unused_leaves_that_rows_would_broadcast_against_stay_dense():
    params = {"scalar": 1.0, "one": jnp.ones(1), "none": jnp.ones((0, 4))}
    _, grads, rows = value_and_row_grad(lambda _: 1.0)(params)
    assert rows == dict.fromkeys(params) and isinstance(grads["scalar"], jax.Array)
    chex.assert_trees_all_equal(grads, jax.grad(lambda _: 1.0)(params))


@pytest.mark.parametrize("count", [1, 12])
def test_accumulating_outside_cannot_mix_rows_up(count):
    tx = optax.MultiSteps(adam_jax.adam(0.1), 2)
    _, grads, rows = value_and_row_grad(lookup)(WEIGHTS, np.arange(count)[::-1])
    with pytest.raises((TypeError, ValueError), match="shape"):
        tx.update(grads, tx.init(WEIGHTS), WEIGHTS, rows=rows)


def test_aux_and_arguments_may_hold_anything():
    marker = object()

    def loss(table, label, *, params):
        return params * lookup(table), [label, None, marker, 3, table[IDS], table]

    (value, aux), grads, rows = value_and_row_grad(loss, has_aux=True)(WEIGHTS, "train", params=2)
    assert aux[:4] == ["train", None, marker, 3] and type(aux[3]) is int
    chex.assert_trees_all_close([value, *aux[4:]], [2 * lookup(WEIGHTS), WEIGHTS[IDS], WEIGHTS])
    np.testing.assert_allclose(as_dense(grads, rows, 12), 2 * jax.grad(lookup)(WEIGHTS), 1e-5)


def test_integer_params_are_refused_as_in_jax():
    with pytest.raises(TypeError, match="grad requires real- or complex-valued inputs"):
        value_and_row_grad(lookup)(jnp.int32(WEIGHTS))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_side_effects_happen_once(wrap):
    calls, counter = [], jax.new_ref(0)

    def loss(table):
        calls.append("Python")
        jax.debug.callback(lambda _: calls.append("callback"), table[IDS])
        counter[...] += 1
        return lookup(table)

    assert wrap(value_and_row_grad(loss))(WEIGHTS)[2] is not None
    jax.effects_barrier()
    assert (calls, counter[...]) == (["Python", "callback"], 1)


def test_nnx_state_comes_back_in_aux(nnx):
    rngs = nnx.Rngs(0)
    layers = nnx.Embed(12, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
    graph, params, rest = nnx.split(nnx.Sequential(*layers), nnx.Param, ...)

    def loss(params):
        model = nnx.merge(graph, params, rest, copy=True)
        return score(model(IDS)), nnx.state(model, nnx.Any(nnx.BatchStat, nnx.RngCount))

    result, grads, rows = jax.jit(value_and_row_grad(loss, has_aux=True))(params)
    expected, dense = jax.jit(jax.value_and_grad(loss, has_aux=True))(params)
    chex.assert_trees_all_close(result, expected, rtol=1e-5)
    table = as_dense(jax.tree.leaves(grads)[0], *jax.tree.leaves(rows), 12)
    np.testing.assert_allclose(table, jax.tree.leaves(dense)[0], 1e-5, 1e-6)


def test_named_scopes_reach_the_profiler():
    lowered = jax.jit(value_and_row_grad(jax.named_scope("encoder")(lookup))).lower(WEIGHTS)
    assert "encoder" in lowered.as_text(debug_info=True)


def test_without_jit_no_dense_gradient_is_made():
    traced = jax.make_jaxpr(value_and_row_grad(lambda t: lookup(t) + jax.jit(lookup)(t)))(WEIGHTS)
    assert all(v.aval.shape != WEIGHTS.shape for equation in traced.eqns for v in equation.outvars)


@pytest.mark.parametrize("axes", [(0, 0), (None, 0), (0, None)])
@pytest.mark.parametrize("mapped", [jax.vmap, jax.pmap])
@pytest.mark.sweep(2)
def test_mapped_over_tables_or_batches(mapped, axes):
    stacks = jnp.stack([WEIGHTS, 2 * WEIGHTS]), np.stack([IDS, 11 - IDS])
    args = [x if axis == 0 else x[0] for x, axis in zip(stacks, axes, strict=True)]
    _, grads, rows = mapped(value_and_row_grad(lookup), in_axes=axes)(*args)
    actual = [as_dense(*x, 12) for x in zip(np.asarray(grads), np.asarray(rows), strict=True)]
    np.testing.assert_allclose(actual, mapped(jax.grad(lookup), in_axes=axes)(*args), 1e-5, 1e-6)


def mesh_of(kind):
    return jax.make_mesh((2,), ("x",), (kind,), devices=jax.devices("cpu"))


LAYOUTS = pytest.mark.parametrize(
    ("layout", "batch"),
    [(P("x"), P()), (P("x"), P("x")), (P(None, "x"), P()), (P(), P("x")), (P(), P())],
    ids=["rows", "rows and batch", "columns", "batch", "replicated"],
)


@LAYOUTS
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.sweep(3)
def test_sharded_under_jit(kind, layout, batch):
    def loss(table, ids):
        if kind == AxisType.Auto:
            return lookup(lax.with_sharding_constraint(table, layout), ids)
        wanted = P(*(batch or [None]), *layout[1:])
        return score(table.at[ids].get(out_sharding=wanted)) + score(
            table.astype("float32").at[ids // 2].get(out_sharding=wanted)
        )

    with jax.set_mesh(mesh_of(kind)):
        table, ids = jax.device_put(WEIGHTS, layout), jax.device_put(IDS, batch)
        assert_agrees(loss, table, ids, wrap=jax.jit)
        assert_agrees(lambda table: 1.0, table, wrap=jax.jit)
        _, grads, rows = jax.jit(value_and_row_grad(loss))(table, ids)
        tx = adam_jax.sgd(-1.0, momentum=0.9)
        updates, _ = jax.jit(tx.update)(grads, tx.init(table), table, rows=rows)
        np.testing.assert_allclose(updates, jax.jit(jax.grad(loss))(table, ids), 1e-5, 1e-6)


@LAYOUTS
@pytest.mark.parametrize("check_vma", [True, False])
@pytest.mark.sweep(3)
def test_inside_shard_map(check_vma, layout, batch):
    mesh, found = mesh_of(AxisType.Auto), []

    def both(table, ids):
        _, grads, rows = value_and_row_grad(lookup)(table, ids % len(table))
        found.append(rows is not None)
        return jax.tree.map(
            lambda x: x[None], (grads, rows, jax.grad(lookup)(table, ids % len(table)))
        )

    specs = {"in_specs": (layout, batch), "out_specs": P("x"), "check_vma": check_vma}
    results = jax.jit(jax.shard_map(both, mesh=mesh, **specs))(WEIGHTS, IDS)
    # JAX sums a replicated table's gradient over the devices, which makes it dense.
    assert found == [not (check_vma and (layout, batch) == (P(), P("x")))]
    for device in range(2):
        grads, rows, dense = jax.tree.map(lambda x, i=device: np.asarray(x)[i], results)
        np.testing.assert_allclose(as_dense(grads, rows, len(dense)), dense, 1e-5, 1e-6)


def test_shard_map_inside_the_loss():
    def loss(table):
        local = jax.shard_map(lambda t, i: t[i], in_specs=(P(), P("x")), out_specs=P("x"))
        return score(local(table, IDS))

    with jax.set_mesh(mesh_of(AxisType.Auto)):
        assert_agrees(loss, np.asarray(WEIGHTS), by_rows=False, wrap=jax.jit)


@pytest.mark.parametrize("recipe", ["step", "parallel_step"])
@pytest.mark.sweep(2)
def test_the_data_parallel_recipes_match_one_device(recipe):
    page, manual = Path(__file__).parents[2] / "docs/rows.md", {}
    examples = re.findall(r"(?s)```python\n(.*?)```", page.read_text("utf-8"))
    exec("\n".join(example for example in examples if "nnx" not in example), manual)
    assert manual["mesh"].size == 8
    batches = np.random.default_rng(0).integers(0, 20, (3, 16))

    def trained(step, place):
        params = manual["model"].init(jax.random.key(0), batches[0])
        params, state = place((params, manual["tx"].init(params)), P())
        for ids in batches:
            params, state, value = step(params, state, place(ids, P("batch")))
        return jax.device_get((params, adam_jax.read_moments(state), value))

    alone = trained(manual["step"], lambda x, _: x)
    together = trained(
        manual[recipe], lambda x, spec: jax.device_put(x, NamedSharding(manual["mesh"], spec))
    )
    chex.assert_trees_all_close(together, alone, rtol=1e-4, atol=1e-8)
