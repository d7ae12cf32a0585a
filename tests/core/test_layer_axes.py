"""Whatever `step_in_backward` computes for one layer is that layer of the whole result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from adam_jax import replay
from adam_jax.backward.axes import on_one_layer, operand_axes

LAYERS = 2
# Equal lengths would hide a wrong axis from any check on shapes.
X, Y = np.random.default_rng(0).normal(size=(2, 4, 4, 4)).astype(np.float32)
# Each operation, and the axes of its result along which layers stay apart.
OPERATIONS = {
    "mul": (lambda: lax.mul(X, Y[:1]), [0, 1, 2]),
    "iota": (lambda: lax.broadcasted_iota("i", (4, 4), 1), [0, 1]),
    "sum": (lambda: lax.reduce_sum(X, (1,)), [0, 1]),
    "squeeze": (lambda: lax.squeeze(X[None], (0,)), [0, 1, 2]),
    "unstack": (lambda: jnp.unstack(X, axis=1), [0, 1]),
    "transpose": (lambda: lax.transpose(X, (1, 2, 0)), [0, 1, 2]),
    "broadcast": (lambda: lax.broadcast_in_dim(X[0, :1], (4, 4, 4), (0, 2)), [0, 1, 2]),
    "merge": (lambda: lax.reshape(X, (16, 4)), [0, 1]),
    "regroup": (lambda: lax.reshape(X, (8, 2, 4)), [0, 2]),
    "concatenate": (lambda: lax.concatenate([X, Y], 1), [0, 2]),
    "split": (lambda: lax.split(X, (2, 2), 1), [0, 2]),
    "stack": (lambda: jnp.stack([X, Y], 1), [0, 2, 3]),
    "pad": (lambda: lax.pad(X, 0.0, [(0, 0, 0), (1, -1, 0), (0, 0, 0)]), [0, 2]),
    "slice": (lambda: lax.slice(X, (0, 1, 0), (4, 3, 4)), [0, 2]),
    "product": (lambda: lax.dot_general(X, Y, (((0,), (2,)), ((2,), (1,)))), [0, 1, 2]),
    "bitcast": (lambda: lax.bitcast_convert_type(X, jnp.uint8), []),
    "cumsum": (lambda: lax.cumsum(X, 0), []),
}


@pytest.mark.parametrize("name", OPERATIONS)
def test_one_layer_of_each_operation(name):
    operation, expected_axes = OPERATIONS[name]
    traced = jax.make_jaxpr(operation)()
    known, equation = replay.known_at_start(traced, []), traced.eqns[-1]
    replay.evaluate(traced.eqns, known, replay.bind)
    inputs = [replay.read(atom, known) for atom in equation.invars]

    def last_layer(x, axis):
        return x if axis is None else np.split(np.asarray(x), LAYERS, axis)[-1]

    found = {axis: operand_axes(equation, axis, LAYERS) for axis in range(4)}
    assert [axis for axis, axes in found.items() if axes is not None] == expected_axes
    for axis in expected_axes:
        parts = list(map(last_layer, inputs, found[axis]))
        results = on_one_layer(equation, parts, axis, LAYERS - 1, LAYERS)
        for result, var in zip(results, equation.outvars, strict=True):
            np.testing.assert_allclose(result, last_layer(known[var], axis), atol=1e-5)
