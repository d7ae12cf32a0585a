"""Small models whose layers are stacked in each of the usual ways. Each gives (params, loss)."""

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

LAYERS, WIDTH, WORDS = 4, 8, 11
TOKENS = np.random.default_rng(0).integers(WORDS, size=(8, 5))


def normal(*shape, seed=0):
    return jnp.asarray(np.random.default_rng([seed, *shape]).normal(0, 0.3, shape), jnp.float32)


def stack(seed=0):
    return {"w": normal(LAYERS, WIDTH, WIDTH, seed=seed), "b": normal(LAYERS, WIDTH, seed=seed)}


def layer(x, weights):
    return x + jnp.tanh(x @ weights["w"] + weights["b"]).astype(x.dtype), None


def scanned(x, layers):
    return jax.lax.scan(layer, x, layers)[0]


def language_model(layers, body):
    """`body(x, layers)` between an embedding and an output layer that is tied to it."""

    def loss(params, tokens):
        x = body(params["embed"][tokens[:, :-1]], params["layers"])
        logits = (x @ params["embed"].T).astype(jnp.float32)
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    return {"embed": normal(WORDS, WIDTH), "layers": layers}, loss


def in_blocks(x, layers):
    blocks = jax.tree.map(lambda w: w.reshape(2, -1, *w.shape[1:]), layers)
    return jax.lax.scan(jax.checkpoint(lambda x, block: (scanned(x, block), None)), x, blocks)[0]


def encoder_and_decoder(x, layers):
    memory = scanned(x, layers["encoder"])
    return jax.lax.scan(lambda x, weights: layer(x * memory, weights), x, layers["decoder"])[0]


def recurrent(x, weights):
    """A scan over time, in which no weight is stacked."""
    inputs = x.swapaxes(0, 1) @ weights["w"][0] + weights["b"][0]
    states = jax.lax.scan(lambda h, x: (jnp.tanh(h @ weights["w"][1] + x),) * 2, inputs[0], inputs)
    return states[1].swapaxes(0, 1)


def unrolled(x, layers, layer=layer):
    for weights in layers:
        x, _ = layer(x, weights)
    return x


def penalized(penalty):
    params, loss = language_model(stack(), scanned)
    return params, lambda p, tokens: loss(p, tokens) + 0.1 * penalty(p)


def with_dropout(x, layers):
    """Its carry starts with scalars, and one of its scanned inputs has changed its width."""

    def block(carry, inputs):
        (key, total, x), (weights, bits) = carry, inputs
        key, own = jax.random.split(key)
        x = layer(x * jax.random.bernoulli(own, 0.8, x.shape), weights)[0] * (bits[1] / 4)
        return (key, total + x.mean(), x), None

    words = jnp.arange(1, LAYERS + 1, dtype=jnp.uint32) * 0x0105
    inputs = layers, jax.lax.bitcast_convert_type(words, jnp.uint8)
    _, total, x = jax.lax.scan(jax.checkpoint(block), (jax.random.key(0), 0.0, x), inputs)[0]
    return x + total


def with_a_gain(x, layers):
    return scanned(x, {"w": layers["w"] * layers["gain"], "b": layers["b"]})


def one_sequence():
    """A start token and positions go into a loop over time, whose input has their size."""

    def loss(params, tokens):
        xs = jnp.concatenate([params["start"], params["embed"][tokens[0]]]) + params["places"][:6]
        return jax.lax.scan(lambda h, x: (jnp.tanh(h + x), None), xs[0], xs)[0].sum()

    shapes = {"start": (1, WIDTH), "embed": (WORDS, WIDTH), "places": (9, WIDTH)}
    return {name: normal(*shape) for name, shape in shapes.items()}, loss


def looked_up_in_the_loop():
    """The table has as many rows as the loop has turns, and is no stack."""

    def loss(table, tokens):
        return jax.lax.scan(lambda h, ids: (h * table[ids % 5].sum(), None), 1.0, tokens.T)[0]

    return normal(5, WIDTH) / 4, loss


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        init = nn.with_partitioning(nn.initializers.normal(0.3), (None, None))
        return x + nn.tanh(nn.Dense(WIDTH, kernel_init=init)(nn.LayerNorm()(x))), None


def linen(axis):
    model = nn.scan(
        nn.remat(Block),
        variable_axes={"params": axis},
        split_rngs={"params": True},
        length=LAYERS,
        metadata_params={nn.PARTITION_NAME: None},
    )()
    layers = model.init(jax.random.key(0), jnp.ones(WIDTH), None)
    return language_model(layers, lambda x, layers: model.apply(layers, x, None)[0])


def equinox():
    make = eqx.filter_vmap(lambda key: eqx.nn.MLP(WIDTH, WIDTH, WIDTH, 1, jnp.tanh, key=key))
    layers, rest = eqx.partition(make(jax.random.split(jax.random.key(0), LAYERS)), eqx.is_array)

    def block(x, weights):
        return x + jax.vmap(jax.vmap(eqx.combine(weights, rest)))(x), None

    return language_model(layers, lambda x, layers: jax.lax.scan(block, x, layers)[0])


def in_nnx(nnx):
    make = nnx.vmap(lambda key: nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(key)))
    graph, layers = nnx.split(make(jax.random.split(jax.random.key(0), LAYERS)))

    @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    @nnx.remat
    def forward(x, linear):
        return x + nnx.tanh(linear(x))

    return language_model(layers, lambda x, layers: forward(x, nnx.merge(graph, layers)))


def with_body(body, layers=stack):
    return lambda: language_model(layers(), body)


STACKED = {
    "scan": with_body(scanned),
    "remat": with_body(lambda x, layers: jax.lax.scan(jax.checkpoint(layer), x, layers)[0]),
    "jit and remat around the scan": with_body(jax.jit(jax.checkpoint(jax.jit(scanned)))),
    "reversed": with_body(lambda x, w: jax.lax.scan(layer, x, w, reverse=True, unroll=2)[0]),
    "cast": with_body(lambda x, layers: scanned(x, optax.tree.cast(layers, jnp.bfloat16))),
    "in blocks": with_body(in_blocks),
    "two stacks": with_body(encoder_and_decoder, lambda: {"encoder": stack(), "decoder": stack(1)}),
    "a penalty on the weights": lambda: penalized(lambda p: optax.tree.norm(p, squared=True)),
    "a penalty by vdot": lambda: penalized(lambda p: optax.tree.vdot(p, p)),
    "a shared gain": with_body(with_a_gain, lambda: {**stack(), "gain": normal(WIDTH)}),
    "sinh": with_body(lambda x, layers: scanned(x, jax.tree.map(jnp.sinh, layers))),
    "a shift by the input": with_body(
        lambda x, layers: scanned(x, {**layers, "w": layers["w"] + x[0, 0, :, None] * x[0, 0]})
    ),
    "merged adapters": with_body(
        lambda x, w: scanned(x, {"w": normal(LAYERS, 8, 8) + w["down"] @ w["up"], "b": w["b"]}),
        lambda: {"down": normal(LAYERS, WIDTH, 2), "up": normal(2, WIDTH), "b": stack()["b"]},
    ),
    "dropout": with_body(with_dropout),
    "linen": lambda: linen(0),
    "linen on axis 1": lambda: linen(1),
    "equinox": equinox,
}
NOT_STACKED = {
    "unrolled": with_body(unrolled, lambda: [{"w": normal(WIDTH, WIDTH), "b": normal(WIDTH)}] * 2),
    "unrolled under remat": with_body(
        lambda x, layers: unrolled(x, layers, jax.checkpoint(layer)),
        lambda: [{"w": normal(WIDTH, WIDTH, seed=n), "b": normal(WIDTH)} for n in range(3)],
    ),
    "recurrent": with_body(recurrent),
    "looked up in the loop": looked_up_in_the_loop,
    "one sequence": one_sequence,
    "frozen": with_body(lambda x, layers: scanned(x, jax.lax.stop_gradient(layers))),
}
