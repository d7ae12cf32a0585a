"""Eight devices in one process."""

import functools
import re

import chex
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import adam_jax
from tests.helpers import FORMATS, OPTIMIZERS, noisy, step

COLLECTIVE = re.compile("all-reduce|all-gather|all-to-all|collective-permute|reduce-scatter")
SPECS = {"bfloat16": P("x", "y"), "float32": P(None, "y"), "float16": P("x")}
WEIGHTS = {dtype: jnp.asarray(noisy(64, 72), dtype) for dtype in SPECS}


def chain(rate):
    parts = optax.trace(0.5), adam_jax.sgd(rate), adam_jax.average_weights(0.5)
    return adam_jax.chain(*parts, master_bits=24)


def make_mesh(kind=AxisType.Auto):
    return jax.make_mesh((4, 2), ("x", "y"), (kind, kind), devices=jax.devices("cpu"))


def three_steps(advance, params, state):
    grads = params
    for _ in range(3):
        params, state = advance(params, state, grads)
    return params, state


def moments_of(state):
    return [state[0].mu, state[0].nu] if hasattr(state[0], "mu") else [state[0][1]]


def assert_sharded_like(state, params):
    arrays = [(path, leaf) for path, leaf in jax.tree.leaves_with_path(state) if leaf.ndim]
    assert arrays
    for path, leaf in arrays:
        assert leaf.sharding.is_equivalent_to(params[path[-1].key].sharding, 2), path


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize(
    "name", ["adam", "adamax", "centered", "momentum", "16bit", "8bit", "chain"]
)
@pytest.mark.sweep(5)
def test_sharded_state_needs_no_collective_and_has_the_same_bits(name, kind):
    tx, mesh = {**OPTIMIZERS, "chain": chain}[name](0.01), make_mesh(kind)
    advance, alone = (
        jax.jit(functools.partial(step, tx)),
        jax.device_put(WEIGHTS, jax.devices("cpu")[0]),
    )
    expected = jax.device_get(three_steps(advance, alone, tx.init(alone)))
    params = jax.device_put(
        WEIGHTS, {key: NamedSharding(mesh, spec) for key, spec in SPECS.items()}
    )
    assert_sharded_like(jax.jit(tx.init)(params), params)
    with jax.set_mesh(mesh):
        for state in (jax.jit(tx.init)(params), tx.init(params)):
            assert_sharded_like(state, params)
        assert not COLLECTIVE.search(advance.lower(params, state, params).compile().as_text())
        actual = three_steps(advance, params, state)
    assert_sharded_like(actual, params)
    chex.assert_trees_all_equal(jax.device_get(actual), expected)


@pytest.mark.parametrize("tx", [adam_jax.adam(0.1), adam_jax.rmsprop(0.1, initial_scale=1.0)])
def test_the_state_of_an_integer_leaf_is_sharded_too(tx):
    params = jax.device_put(
        {"n": jnp.ones((8, 8), int), "w": jnp.ones((8, 8))}, NamedSharding(make_mesh(), P("x"))
    )
    assert_sharded_like(jax.jit(tx.init)(params), params)


@pytest.mark.parametrize("state_format", FORMATS)
class TestEveryFormat:
    def test_linen_annotations(self, state_format):
        layer = nn.Dense(8, kernel_init=nn.with_partitioning(nn.initializers.ones, ("x", "y")))
        params = layer.init(jax.random.key(0), jnp.ones(8))
        tx = adam_jax.adamw(0.1, state_format=state_format)
        _, state = step(tx, params, tx.init(params), params)
        for moment in moments_of(nn.get_partition_spec(state)):
            assert moment["params"]["kernel"] == P("x", "y")

    @pytest.mark.sweep(3)
    def test_nnx_annotations(self, state_format, nnx):
        with jax.set_mesh(make_mesh()):
            init = nnx.with_partitioning(nn.initializers.ones, ("x", "y"))
            model = nnx.Linear(8, 8, kernel_init=init, rngs=nnx.Rngs(0))
            optimizer = nnx.Optimizer(
                model, adam_jax.adamw(0.1, state_format=state_format), wrt=nnx.Param
            )
            optimizer.update(model, nnx.state(model))
        for moment in moments_of(optimizer.opt_state):
            assert moment["kernel"].get_value().sharding.spec == P("x", "y")

    @pytest.mark.sweep(3)
    def test_replicas_never_drift(self, state_format):
        tx, devices = adam_jax.adamw(0.01, state_format=state_format), jax.devices("cpu")
        weights = jax.device_put(WEIGHTS["bfloat16"], devices[0])

        def train(params):
            return three_steps(functools.partial(step, tx), params, tx.init(params))[0]

        copies = np.stack([weights] * 8)
        per_shard = jax.shard_map(
            lambda block: train(block[0])[None],
            mesh=make_mesh(),
            in_specs=P(("x", "y")),
            out_specs=P(("x", "y")),
        )
        expected = np.stack([jax.jit(train)(weights)] * 8)
        for replicated in (jax.pmap(train, devices=devices), jax.jit(per_shard)):
            np.testing.assert_array_equal(replicated(copies), expected)
