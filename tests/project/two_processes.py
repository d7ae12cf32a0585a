"""One process of a fully sharded training run: see test_distributed.py."""

import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import adam_jax

MODEL = nn.Sequential([nn.Dense(16), nn.tanh, nn.Dense(8)])
TX = adam_jax.adamw(0.01, state_format="16bit")
INPUTS = np.random.default_rng(0).normal(size=(32, 8)).astype(np.float32)


@jax.jit
def step(run, inputs):
    loss, grads = jax.value_and_grad(lambda p: ((MODEL.apply(p, inputs) - inputs) ** 2).mean())(
        run["params"]
    )
    updates, state = TX.update(grads, run["state"], run["params"])
    return {"params": optax.apply_updates(run["params"], updates), "state": state}, loss


def train(devices, steps, restore=None):
    mesh = jax.make_mesh((len(devices),), ("x",), (AxisType.Auto,), devices=devices)
    rows = NamedSharding(mesh, P("x"))
    with jax.set_mesh(mesh):
        params = jax.jit(lambda: MODEL.init(jax.random.key(0), INPUTS), out_shardings=rows)()
        run, losses = {"params": params, "state": jax.jit(TX.init)(params)}, []
        inputs = jax.jit(lambda: jnp.asarray(INPUTS), out_shardings=rows)()
    if restore:
        run = ocp.StandardCheckpointer().restore(restore, run)
    for _ in range(steps):
        run, loss = step(run, inputs)
        losses.append(float(loss))
    return run, losses


if __name__ == "__main__":
    port, rank, path = sys.argv[1:]
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, int(rank), coordinator_bind_address=address, initialization_timeout=120
    )
    run, losses = train(jax.devices(), 10)
    assert not any(leaf.is_fully_addressable for leaf in jax.tree.leaves(run["state"]))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(Path(path), run)
    print(losses[-1])
