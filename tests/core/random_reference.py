"""What a case should do: plain Optax in float32, and how far rounding may take a run from it."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from tests.core.random_cases import Call, PerLeaf, theirs

# How many arrays of a parameter's shape each part keeps, before momentum and centering.
WITH_8_BITS = [
    *("adam", "adamw", "nadam", "nadamw", "adamax", "adamaxw", "radam", "lamb"),
    *("scale_by_adam", "scale_by_adamax", "scale_by_moments", "scale_by_infinity_norm"),
]
ARRAYS = {
    **dict.fromkeys([*WITH_8_BITS, "adabelief", "lp_adam", "scale_by_lp_norm"], 2),
    **dict.fromkeys(["lion", "rmsprop", "adagrad", "trace", "ema", "apply_every", "MultiSteps"], 1),
    "amsgrad": 3,
    "sgd": 0,
}
WRAPPERS = [
    *("chain", "MultiSteps", "apply_if_finite", "masked", "partition"),
    *("conditionally_mask", "conditionally_transform"),
]
OUR_OPTIONS = dict.fromkeys(["state_format", "master_bits", "offload", "skip_nonfinite"])

# A step's relative error, by the bytes of a moment. The manual gives 0.9% and 18% for the compact
# formats, and promises 1e-4 in float32.
STEP_ERROR = {4: 1e-4, 2: 0.01, 1: 0.2}
# Chance exceeds six standard deviations twice in a billion comparisons.
SIGMAS = 6


def in_optax(call):
    """Optax's way to write a call."""
    match call.name:
        case "inject_hyperparams":
            return in_optax(call.args[0])
        case "bias_correction" | "average_weights":
            return theirs.identity()
        case "scale_by_moments":
            return theirs.scale_by_adam(*call.args)
        case "scale_by_infinity_norm":
            return theirs.scale_by_adamax(*call.args)
        case "scale_by_lp_norm":  # The cases have p = 2, which is Adam with the square of b2.
            return theirs.scale_by_adam(call.args[1], call.args[2] ** 2)
        case "lp_adam":
            return theirs.adam(call.args[0], b2=call.options["b2"] ** 2)
    return call.with_options(**OUR_OPTIONS)


def _made(value):
    """The reference's trees are dicts with the leaves' positions as keys."""
    if isinstance(value, PerLeaf):
        return dict(enumerate(value.values))
    if not isinstance(value, Call):
        return value
    call = in_optax(value)
    args, options = jax.tree.map(_made, (call.args, call.options))
    if call.name == "factored_adamw":
        return _lazy(_factored_adamw(*args, **options))
    made = getattr(optax, call.name)(*args, **options)
    if call.name in WRAPPERS:
        return optax.GradientTransformationExtraArgs(made.init, made.update)
    return made if callable(made) else _lazy(made)


def _factored_adamw(rate, weight_decay, mask=None, b2=0.999, eps=1e-8):
    """Optax's corrected averages of g² and then of g/√v. Only a `STACK` is factored."""
    squares, momentum = optax.ema(b2), optax.ema(0.9)

    def normalized(g, v):
        if v.ndim == 3:
            rows, columns, both = (v.mean(axis, keepdims=True) for axis in (2, 1, (1, 2)))
            v = jnp.maximum(rows * columns / (both + 1e-37), jnp.minimum(rows, columns) / 4)
        return g / jnp.maximum(jnp.sqrt(v), eps)

    def update(grads, state, _):
        v, state = squares.update(jax.tree.map(jnp.square, grads), state)
        largest = jnp.sqrt((1 - b2**state.count) / (1 - b2))
        return jax.tree.map(lambda *x: normalized(*x).clip(-largest, largest), grads, v), state

    decay = optax.add_decayed_weights(weight_decay, mask)
    first = optax.GradientTransformation(squares.init, update)
    return optax.chain(first, momentum, decay, optax.scale_by_learning_rate(rate))


def _lazy(part):
    """Where there is no gradient, the update is zero and the moments stay. Counts go on."""

    def update(updates, state, params, *, read):
        def where_read(path, new, old):
            place = getattr(path[-1], "key", None)
            return np.where(read[place], new, old) if place in read else new

        # Optax refuses the scalars that NumPy's arithmetic makes of arrays with no axes.
        given = jax.tree.map(
            lambda x: x if np.ndim(x) else jnp.asarray(x), (updates, state, params)
        )
        updates, new_state = part.update(*given)
        old = jax.tree.map(np.zeros_like, updates), state
        return jax.tree.map_with_path(where_read, (updates, new_state), old)

    return optax.GradientTransformationExtraArgs(part.init, update)


def _dense(gradient, ids, shape):
    """A gradient of the weight's shape, and the elements that it reaches."""
    dense, read = np.zeros(shape, np.float32), np.zeros(shape, bool)
    if ids is not None:
        np.add.at(dense, ids[ids >= 0], np.float32(gradient[ids >= 0]))
        read[ids[ids >= 0]] = True
    elif gradient is not None:
        dense[...], read[...] = gradient, True
    return dense, read


def _skipped(state, so_far=False):
    """Whether some wrapper has just held a step back, with no later part that has moments."""
    if isinstance(state, optax.MultiStepsState):
        return bool(state.mini_step) or _skipped(state.inner_opt_state)
    if isinstance(state, optax.ApplyEvery):
        return bool(state.count)
    if isinstance(state, optax.ApplyIfFiniteState):
        return not state.last_finite or _skipped(state.inner_state, so_far)
    if not isinstance(state, tuple | dict):
        return so_far and not np.ndim(state)
    for part in state.values() if isinstance(state, dict) else state:
        so_far = _skipped(part, so_far)
    return so_far


class Expected(NamedTuple):
    """Each has an entry for each leaf."""

    weights: list  # Before the first step and after each one.
    updates: list
    average: list | None


# Without jit, a case has nothing to compile that an earlier one has not compiled already.
@jax.disable_jit()
def expected_of(case):
    tx, params = _made(case.optimizer), dict(enumerate(map(np.float32, case.weights())))
    state, history, steps, taken = tx.init(params), [params], [], []
    for batch in case.batches():
        grads, read = {}, {}
        for place, leaf in enumerate(case.leaves):
            grads[place], read[place] = _dense(batch.grads[place], batch.rows[place], leaf.shape)
        is_bad = not all(np.isfinite(g).all() for g in grads.values())
        skips = is_bad and "skip_nonfinite" in case.optimizer.options
        updates = jax.tree.map(np.zeros_like, grads)
        if not skips:
            with np.errstate(invalid="ignore"):
                updates, state = tx.update(grads, state, params, read=read)
        params = optax.apply_updates(params, updates)
        history.append(params)
        steps.append(updates)
        taken.append(not skips and not _skipped(state))
    weights, updates = ([np.float64([x[i] for x in xs]) for i in params] for xs in (history, steps))
    for call in case.optimizer.calls():
        if call.name == "average_weights":
            averages = [_average(w[0], w[1:][taken], *call.args, **call.options) for w in weights]
            return Expected(weights, updates, averages)
    return Expected(weights, updates, None)


def _average(start, later, decay, bias_correction=False):
    shares = (1 - decay) * decay ** np.arange(len(later))[::-1]
    if bias_correction and len(later):
        shares /= shares.sum()
    return start + np.tensordot(shares, later - start, 1)


def moment_bytes(call, place, dtype, state_format="auto"):
    """The most bytes that an element may have in each moment of the leaf at `place`."""
    state_format = call.options.get("state_format", state_format)
    arrays = ARRAYS.get(call.name, 0) + len(call.options.keys() & {"momentum", "centered"})
    if call.name == "factored_adamw":
        yield from [{"float32": 4, "16bit": 2}.get(state_format, 1), 4]
    elif state_format == "8bit" and call.library == "ours" and call.name in WITH_8_BITS:
        yield from [1] * arrays
    elif state_format in ("16bit", "8bit") or (state_format, dtype) == ("auto", "bfloat16"):
        yield from [2] * arrays
    else:
        yield from [4] * arrays

    inner = call.args
    if call.name == "partition":
        inner = [call.args[0][call.args[1].values[place]]]
    elif call.name == "masked" and not call.args[1].values[place]:
        inner = []
    for part in inner:
        if isinstance(part, Call):
            yield from moment_bytes(part, place, dtype, state_format)


def most_state_bytes(case):
    """Of the arrays that are not scalars. "auto" is not a compact format, so it may take 4."""
    averages = any(call.name == "average_weights" for call in case.optimizer.calls())
    low_bytes = case.optimizer.options.get("master_bits", 16) // 8 - 2
    total = 0
    for place, leaf in enumerate(case.leaves):
        each = sum(moment_bytes(case.optimizer, place, "float32")) + 4 * averages
        each += low_bytes * (leaf.dtype != "float32")
        total += each * math.prod(leaf.shape) * (leaf.shape != ())
    return total


class Precision(NamedTuple):
    spacing: float  # Of a stochastically rounded weight, relative to its size.
    noise: float  # Of a step, relative to its size.
    bias: float  # Likewise.


def precision_of(case, place):
    dtype, master_bits = case.leaves[place].dtype, case.optimizer.options.get("master_bits", 16)
    rounded = dtype != "float32" and master_bits != 32
    spacing = float(jnp.finfo(dtype).eps) / 2 ** (master_bits - 16) if rounded else 0.0
    # A rounded weight passes its noise on to the step, through weight decay.
    noise = STEP_ERROR[min([2 if rounded else 4, *moment_bytes(case.optimizer, place, dtype)])]
    # Rounding has no bias, but a quotient of rounded moments has one of the second order.
    return Precision(spacing, noise, bias=STEP_ERROR[4] + noise**2)


def assert_close(actual, expected, start, updates, precision, label):
    """Compares a leaf with the reference, which `updates` have taken from `start` to `expected`."""
    error, distance = np.float64(actual) - expected, abs(updates).sum(0)
    size = abs(start) + distance
    float32_error = len(updates) * np.finfo(np.float32).eps * size
    if precision.noise == STEP_ERROR[4]:
        excess = abs(error) - precision.noise * distance.max() - float32_error
        assert excess.max() <= 0, f"{label} is off by {abs(error).max():.3g}, {_of(distance)}"
        return

    # Rounding a step u to a grid of spacing s adds a variance of at most s·|u|, and at most s²/4.
    spacing = precision.spacing * size
    variance = np.minimum(spacing * abs(updates), spacing**2 / 4).sum(0)
    deviation = np.sqrt(variance + (precision.noise * distance) ** 2) + float32_error
    # Rare jumps of a whole spacing have a longer tail than a normal law: Bernstein's inequality.
    jumps = SIGMAS**2 / 3 * spacing.max()
    total = np.linalg.norm(deviation)

    scatter, limit = np.linalg.norm(error), total + SIGMAS * deviation.max() + jumps
    assert scatter <= limit, f"{label} has an error of norm {scatter:.3g}, above {limit:.3g}"
    drift = np.sum(error * np.sign(expected - start))
    limit = SIGMAS * total + jumps + precision.bias * distance.sum()
    assert abs(drift) <= limit, (
        f"{label} is ahead by {drift / error.size:.3g} on average, {_of(distance)}. "
        f"Rounding explains {limit / error.size:.3g}"
    )


def _of(distance):
    return f"after a mean distance of {distance.mean():.3g}"
