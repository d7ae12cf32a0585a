"""Row updates, and the gradients for them."""

import functools

import chex
import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import adam_jax
from tests import reference
from tests.core.test_stages import QuasiHyperbolic
from tests.helpers import FORMATS, OPTIMIZERS, noisy, relative_error, temporary_bytes

TABLE = noisy(16, 64) / 8
# Repeats and padding, and the last rows are never touched.
BATCHES = list(
    zip(
        np.random.default_rng(0).integers(-1, 12, (12, 2, 5)),
        np.float32(jnp.bfloat16(noisy(12, 640, mean=0.5))).reshape(12, 2, 5, 64),
        strict=True,
    )
)


def train(tx, table=TABLE, batches=BATCHES, state=None):
    @jax.jit
    def advance(params, state, indices, rows):
        grads = {"table": rows.astype(table.dtype), "dense": params["dense"]}
        updates, state = tx.update(grads, state, params, rows={"table": indices, "dense": None})
        return optax.apply_updates(params, updates), state

    params = {"table": jnp.asarray(table), "dense": jnp.ones(3)}
    state = tx.init(params)
    for batch in batches:
        params, state = advance(params, state, *batch)
    return params, state


def stages(rate):
    decay = adam_jax.add_decayed_weights(0.1)
    return adam_jax.scale_by_moments(), adam_jax.bias_correction(0.9, 0.999), decay, rate


ADAMW = functools.partial(adam_jax.adamw, 0.01, weight_decay=0.1)


@pytest.mark.parametrize(
    ("tx", "dtype", "tolerance"),
    [
        (ADAMW(), "f", 1e-5),
        (ADAMW(state_format="16bit"), "f", 0.01),
        (ADAMW(state_format="8bit"), "f", 0.15),
        (ADAMW(), "bfloat16", 0.05),
        (adam_jax.chain(ADAMW(), master_bits=24), "bfloat16", 0.02),
        (optax.chain(*stages(adam_jax.scale_by_learning_rate(0.01))), "f", 1e-5),
        (adam_jax.chain(*stages(optax.scale(-0.01))), "f", 1e-5),
        (
            adam_jax.chain(optax.inject_hyperparams(adam_jax.adamw)(0.01, weight_decay=0.1)),
            "bfloat16",
            0.05,
        ),
        (optax.partition({1: ADAMW(), 2: adam_jax.lamb(0.1)}, {"table": 1, "dense": 2}), "f", 1e-5),
    ],
)
@pytest.mark.sweep(2)
def test_lazy_adam(tx, dtype, tolerance):
    start = jnp.asarray(TABLE, dtype)
    table = train(tx, start)[0]["table"]
    expected = reference.lazy_adam(start, BATCHES, 0.01, weight_decay=0.1)
    np.testing.assert_array_equal(table[12:], start[12:])
    origin = np.float64(start)
    assert relative_error(np.float64(table) - origin, expected - origin) < tolerance


@pytest.mark.parametrize("name", [*OPTIMIZERS, "a user's"])
@pytest.mark.sweep(5)
def test_all_rows_in_any_order_give_the_dense_step(name):
    users = adam_jax.chain(QuasiHyperbolic(0.9, 0.999, 0.7), adam_jax.scale_by_learning_rate(0.01))
    tx, table = OPTIMIZERS[name](0.01) if name in OPTIMIZERS else users, jnp.bfloat16(TABLE)
    order = np.random.default_rng(0).permutation(16)
    _, state = tx.update(table, tx.init(table), table)
    dense, by_rows = (
        tx.update(table, state, table),
        tx.update(table[order], state, table, rows=order),
    )
    # The rounding noise is the same too, so only a value on the edge can come out otherwise.
    for ours, theirs in zip(jax.tree.leaves(by_rows), jax.tree.leaves(dense), strict=True):
        if name != "8bit" or not ours.ndim:
            assert np.mean(ours != theirs) < 0.005
    assert relative_error(np.float64(by_rows[0]), np.float64(dense[0])) < 0.2


@pytest.mark.parametrize("state_format", FORMATS)
@pytest.mark.sweep(3)
def test_untouched_rows_keep_their_moments(state_format):
    tx = ADAMW(state_format=state_format)
    once = [(np.int32([0, 1]), np.ones((2, 64), "f"))]
    later = [(np.int32([1, -1]), np.ones((2, 64), "f"))] * 300
    m, v = adam_jax.read_moments(train(tx, batches=once + later)[1])
    np.testing.assert_allclose([m["table"][0].mean(), v["table"][0].mean()], [0.1, 1e-3], 0.05)


def test_clipping_sees_the_norm_of_the_dense_gradient():
    tx, (indices, rows) = (
        adam_jax.chain(optax.clip_by_global_norm(1.0), adam_jax.sgd(1.0)),
        BATCHES[0],
    )
    dense = np.zeros((17, 64))
    np.add.at(dense, indices, rows)
    updates, _ = tx.update(rows, tx.init(TABLE), TABLE, rows=indices)
    assert relative_error(updates, -dense[:16] / np.linalg.norm(dense[:16])) < 1e-6


@pytest.mark.parametrize("outside", [-2, 16, 2**31 - 1])
def test_an_index_outside_the_table_is_refused_or_under_jit_dropped(outside):
    tx, rows = ADAMW(), np.int32([3, outside])
    update = functools.partial(tx.update, TABLE[:2], tx.init(TABLE), TABLE)
    with pytest.raises(IndexError, match=f"holds {outside}.*16 rows"):
        update(rows=rows)
    chex.assert_trees_all_equal(jax.jit(update)(rows=rows), jax.jit(update)(rows=np.int32([3, -1])))


@pytest.mark.parametrize(
    ("tx", "count", "rows", "message"),
    [
        (ADAMW(), 3, {"t": np.arange(2)}, r"rows\['t'\] has shape \(2,\).*\(3, 64\)"),
        (ADAMW(), 2, {"t": np.ones(2)}, r"rows\['t'\] must be an array of integers"),
        (ADAMW(), 2, {"typo": np.arange(2)}, r"rows\['typo'\] has no table"),
        (adam_jax.lamb(0.1), 2, None, "TrustRatio cannot update t by rows"),
        (adam_jax.chain(ADAMW(), adam_jax.average_weights(0.9)), 2, None, "WeightAverage cannot"),
        (adam_jax.chain(ADAMW(), offload=True), 2, None, "host memory"),
        (adam_jax.chain(optax.adam(0.1)), 1, None, "cannot work by rows"),
        (adam_jax.chain(optax.MultiSteps(ADAMW(), 2)), 16, None, "cannot work by rows"),
        (adam_jax.scale_by_adam(), 16, None, "could be taken for the whole table"),
    ],
)
def test_what_cannot_work_by_rows_refuses(tx, count, rows, message):
    params = {"t": TABLE}
    with pytest.raises((TypeError, ValueError), match=message):
        tx.update(
            {"t": TABLE[:count]}, tx.init(params), params, rows=rows or {"t": np.arange(count)}
        )


@pytest.mark.parametrize("state_format", FORMATS)
def test_no_temporary_as_large_as_the_table(state_format):
    table, rows = jax.ShapeDtypeStruct((2**20, 32), "f"), jax.ShapeDtypeStruct((64,), "i")
    tx = adam_jax.chain(optax.clip_by_global_norm(1.0), ADAMW(), state_format=state_format)
    assert temporary_bytes(tx, table, jnp.ones((64, 32)), rows=rows) < table.size // 8


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_a_table_sharded_by_rows(kind):
    tx, mesh = ADAMW(), jax.make_mesh((4,), ("x",), (kind,), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        params, state = train(tx, jax.device_put(TABLE, NamedSharding(mesh, P("x"))))
    for array in params["table"], state[0].nu["table"]:
        assert array.sharding.is_equivalent_to(NamedSharding(mesh, P("x")), 2)
    expected = reference.lazy_adam(TABLE, BATCHES, 0.01, weight_decay=0.1)
    np.testing.assert_allclose(params["table"], expected, atol=1e-6)


USERS, ITEMS = np.int32([[3, 4999, 3], [7, 0, 3]]), np.int32([[1, 1, 2], [2, 9, 1]])


class Linen(nn.Module):
    @nn.compact
    def __call__(self):
        users, items = nn.Embed(5000, 4, dtype=jnp.bfloat16), nn.Embed(5000, 4)
        return nn.Dense(1)(users(USERS) * items(ITEMS) + items(USERS))


def in_linen(_):
    return Linen().init(jax.random.key(0)), Linen().apply


def in_nnx(request):
    nnx = request.getfixturevalue("nnx")
    rngs = nnx.Rngs(0)
    layers = [
        nnx.Embed(5000, 4, rngs=rngs),
        nnx.Embed(5000, 4, rngs=rngs),
        nnx.Linear(4, 1, rngs=rngs),
    ]
    graph, params = nnx.split(nnx.List(layers))

    def apply(params):
        users, items, dense = nnx.merge(graph, params)
        return dense(users(USERS) * items(ITEMS))

    return params, apply


def in_equinox(_):
    key = jax.random.key(0)
    layers = [*(eqx.nn.Embedding(5000, 4, key=key) for _ in "ab"), eqx.nn.Linear(4, 1, key=key)]

    def apply(layers):
        users, items, dense = layers
        score = lambda u, i: dense(users(u) * items(i) + items(jnp.int32(5)))  # noqa: E731
        return jax.vmap(jax.vmap(score))(USERS, ITEMS)

    return layers, apply


@pytest.mark.parametrize("model", [in_linen, in_nnx, in_equinox])
def test_row_gradients_of_an_unchanged_model(model, request):
    params, apply = model(request)

    def loss(params, target):
        return ((apply(params) - target) ** 2).mean()

    by_rows = jax.jit(adam_jax.value_and_row_grad(loss))
    value, grads, rows = by_rows(params, 1.0)
    expected_value, dense = jax.value_and_grad(loss)(params, 1.0)
    assert len(jax.tree.leaves(rows)) == 2
    np.testing.assert_allclose(
        [value, optax.tree.norm(grads)], [expected_value, optax.tree.norm(dense)], 0.01
    )
    tx = adam_jax.sgd(-1.0)
    updates, _ = tx.update(grads, tx.init(params), params, rows=rows)
    chex.assert_trees_all_close(updates, dense, rtol=0.01, atol=1e-4)
    assert by_rows.lower(params, 1.0).compile().memory_analysis().temp_size_in_bytes < 5000 * 4


def test_row_updates_through_the_nnx_optimizer(nnx):
    model = nnx.Embed(8, 2, embedding_init=nn.initializers.ones, rngs=nnx.Rngs(0))
    optimizer, (graph, params) = (
        nnx.Optimizer(model, adam_jax.sgd(1.0), wrt=nnx.Param),
        nnx.split(model),
    )
    _, grads, rows = adam_jax.value_and_row_grad(lambda p: nnx.merge(graph, p)(ITEMS[0]).sum())(
        params
    )
    optimizer.update(model, grads, rows=rows)
    np.testing.assert_array_equal(model.embedding[:4, 0], [1, -1, 0, 1])


def test_a_tied_table_stays_dense_or_is_refused():
    def loss(params):
        return (params["t"][ITEMS] @ params["t"].T).sum(), jnp.int32(7)

    params = {"t": jnp.asarray(TABLE)}
    (_, aux), grads, rows = adam_jax.value_and_row_grad(loss, has_aux=True)(params)
    assert (aux, rows) == (7, {"t": None})
    chex.assert_trees_all_close(grads, jax.grad(loss, has_aux=True)(params)[0], atol=1e-5)
    with pytest.raises(ValueError, match=r"params\['t'\] has no row gradient.*(transpose|dot)"):
        adam_jax.value_and_row_grad(loss, tables={"t": True}, has_aux=True)(params)


def test_rows_that_multisteps_could_mix_up_are_refused():
    tx = optax.MultiSteps(ADAMW(), 2)
    with pytest.raises(ValueError, match="as many rows as its table.*Add a row of zeros"):
        tx.update(TABLE, tx.init(TABLE), TABLE, rows=np.arange(16)[::-1])


def test_a_touched_row_is_rescaled_once():
    """When `mu_scale` halves, the whole table moves to the new scale before any row steps."""
    tx, table = adam_jax.adam(0.1, state_format="8bit"), jnp.ones((3, 4096))
    update = jax.jit(lambda state, rows: tx.update(table[:2], state, table, rows=rows)[1])
    states = [tx.init(table)]
    for _ in range(60):
        states.append(update(states[-1], np.int32([0, 1])))
    assert len({float(state[0].mu_scale) for state in states[1:]}) > 1
    means = [adam_jax.read_moments(state)[0][0].mean() for state in states]
    np.testing.assert_allclose(means, 1 - 0.9 ** np.arange(61), rtol=0.02)


def test_rows_and_indices_that_are_sharded_on_an_explicit_mesh():
    mesh = jax.make_mesh((2, 2), ("x", "y"), (AxisType.Explicit,) * 2, devices=jax.devices("cpu"))
    by_batch, by_both = (NamedSharding(mesh, spec) for spec in (P("x"), P("x", None, "y")))
    with jax.set_mesh(mesh):
        batches = [jax.device_put(batch, (by_batch, by_both)) for batch in BATCHES]
        params, _ = train(ADAMW(), jax.device_put(TABLE, P(None, "y")), batches)
    expected = reference.lazy_adam(TABLE, BATCHES, 0.01, weight_decay=0.1)
    np.testing.assert_allclose(params["table"], expected, atol=1e-6)
