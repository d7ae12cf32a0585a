"""The optimizers that the benchmarks compare. Each is made from Optax or from adam_jax."""

import importlib.util

import jax
import optax

import adam_jax

OPTIMIZERS = (
    *("adamw", "adam", "nadam", "nadamw", "adamax", "adamaxw", "amsgrad", "rmsprop", "sgd"),
    *("adabelief", "radam", "lion", "lamb", "lp_adam"),
)
CHAINS = (
    "stages",
    "optax.chain",
    "clipped",
    "accumulated",
    "finite",
    "foreign",
    "master",
    "average",
)
# Other 8-bit Adams, and the function that each must have. flashoptim-jax is a third party's port.
_PEERS = {"flashoptim_jax": "flash_adamw", "rollfast": "adamw8"}


def installed_peers() -> list[str]:
    present = filter(importlib.util.find_spec, _PEERS)
    return [name for name in present if hasattr(importlib.import_module(name), _PEERS[name])]


def peer(name: str, rate, weight_decay, **options):
    """The peer's `init`, and its step from (params, state, grads) to (params, state)."""
    make = getattr(importlib.import_module(name), _PEERS[name])
    if name == "rollfast":
        tx = make(rate, weight_decay=weight_decay, **options)
        return tx.init, step_of(tx)
    # It refuses master bits on float32 weights, and on bfloat16 ones they are work that the other
    # contenders do not do.
    fused = jax.default_backend() == "gpu"
    return make(rate, weight_decay=weight_decay, master_weight_bits=None, fused=fused, **options)


def step_of(tx):
    def step(params, state, grads, **extra):
        updates, state = tx.update(grads, state, params, **extra)
        return optax.apply_updates(params, updates), state

    return step


def make(recipe: str, contender: str, rate):
    """`contender` is "optax", or one of our state formats."""
    ours = contender != "optax"
    library, options = (adam_jax, {"state_format": contender}) if ours else (optax, {})

    def adamw():
        return library.adamw(rate, weight_decay=0.1, **options)

    match recipe:
        case "adamw":
            return adamw()
        case "sgd" | "radam":  # At a rate that makes their first step as long as the others'.
            momentum = {"momentum": 0.9} if recipe == "sgd" else {}
            return getattr(library, recipe)(100 * rate, **momentum, **options)
        case "factored":
            return adam_jax.factored_adamw(rate, weight_decay=0.1, **options) if ours else adamw()
        case "lamb":
            return library.lamb(100 * rate, **options)
        case "lp_adam":  # Optax has none, but p = 2 is Adam.
            return adam_jax.lp_adam(rate, 2, **options) if ours else optax.adam(rate, b2=0.999**2)
        case "stages" | "optax.chain" if ours:
            return (adam_jax if recipe == "stages" else optax).chain(
                adam_jax.scale_by_moments(**options),
                adam_jax.bias_correction(0.9, 0.999),
                adam_jax.add_decayed_weights(0.1),
                adam_jax.scale_by_learning_rate(rate),
            )
        case "clipped":
            return library.chain(optax.clip_by_global_norm(1.0), adamw())
        case "accumulated":
            return library.chain(optax.MultiSteps(adamw(), 4))
        case "finite":
            return library.chain(optax.apply_if_finite(adamw(), 3))
        case "foreign":
            return library.chain(optax.adamw(rate, weight_decay=0.1), **options)
        case "master" if ours:
            return adam_jax.chain(adamw(), master_bits=24)
        case "average" if ours:
            return adam_jax.chain(adamw(), adam_jax.average_weights(0.999))
    return adamw() if recipe in CHAINS else getattr(library, recipe)(rate, **options)
