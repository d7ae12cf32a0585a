"""Which operations can work on one layer at a time, and along which axes of their operands.

If n layers lie along an axis, layer i is the i-th of n equal and contiguous blocks of it. So they
still lie along the first axis after a stack has been flattened.
"""

import math
from collections.abc import Iterator, Sequence

from jax import Array, lax
from jax.extend import core

from adam_jax import replay
from adam_jax.replay import Atom, shape_of

# Where the layers lie in each operand. One that is the same for all layers has None.
type Axes = list[int | None]

ELEMENTWISE = {
    *("abs", "acos", "acosh", "add", "add_any", "and", "asin", "asinh", "atan", "atan2", "atanh"),
    *("bitcast_convert_type", "cbrt", "ceil", "clamp", "complex", "conj", "convert_element_type"),
    *("copy", "cos", "cosh", "div", "eq", "erf", "erf_inv", "erfc", "exp", "exp2", "expm1"),
    *("floor", "ge", "gt", "imag", "integer_pow", "is_finite", "le", "log", "log1p", "log2"),
    *("logistic", "lt", "max", "min", "mul", "name", "ne", "neg", "nextafter", "not"),
    *("one_minus_square", "or", "pow", "real", "reduce_precision", "rem", "reshard", "round"),
    *("rsqrt", "select_n", "sharding_constraint", "shift_left", "shift_right_arithmetic"),
    *("shift_right_logical", "sign", "sin", "sinh", "sqrt", "square", "stop_gradient", "sub"),
    *("tan", "tanh", "xor"),
}
_ONE_FOR_EACH = {"device_put", "optimization_barrier"}  # They give a result for each operand.
# Each reduction, and what joins its results for two layers.
REDUCTIONS = {
    **{"reduce_and": lax.bitwise_and, "reduce_or": lax.bitwise_or, "reduce_prod": lax.mul},
    **{"reduce_max": lax.max, "reduce_min": lax.min, "reduce_sum": lax.add, "dot_general": lax.add},
}
# These make activations from a weight, and a weight's gradient from activations.
SUMS = {"conv_general_dilated", "dot_general", "ragged_dot_general", "reduce_sum", "scatter-add"}


def holds_matrices(atom: Atom) -> bool:
    """With a stack of vectors there is little to save, and it may be a table or a sequence."""
    return sum(length > 1 for length in shape_of(atom)) > 2


def known_axes(equation: core.JaxprEqn, axes: dict[core.Var, int]) -> Axes:
    return [axes.get(x) if isinstance(x, core.Var) else None for x in equation.invars]


def layer_axes(equation: core.JaxprEqn, given: Axes, layers: int) -> Iterator[tuple[int, Axes]]:
    """Where the layers may lie in the results, and then in all operands, if some have `given`."""
    for axis in range(len(shape_of(equation.outvars[0])) if equation.outvars else 0):
        if (axes := operand_axes(equation, axis, layers)) is not None and _agree(given, axes):
            yield axis, axes


def total_axes(equation: core.JaxprEqn, given: Axes) -> Axes | None:
    """Where the layers lie in all operands, if the equation is a reduction over them."""
    choices: list[Axes] = []
    if equation.primitive.name == "dot_general":
        choices = [*map(list, zip(*equation.params["dimension_numbers"][0], strict=True))]
    elif equation.primitive.name in REDUCTIONS:
        choices = [[axis] for axis in equation.params["axes"]]
    return next((axes for axes in choices if _agree(given, axes)), None)


def _agree(given: Axes, axes: Axes) -> bool:
    return all(known in (None, axis) for known, axis in zip(given, axes, strict=True))


def operand_axes(equation: core.JaxprEqn, axis: int, layers: int) -> Axes | None:
    """For results whose layers lie along `axis`, or None if they are not known to stay apart."""
    name, settings = equation.primitive.name, equation.params
    shapes, result = list(map(shape_of, equation.invars)), shape_of(equation.outvars[0])
    if axis >= len(result) or result[axis] % layers:
        return None
    same: Axes = [axis if shape[axis : axis + 1] == (result[axis],) else None for shape in shapes]
    if name in ELEMENTWISE or name == "iota" or (name in _ONE_FOR_EACH and len(shapes) == 1):
        # A bitcast to another width adds an axis or drops one.
        return same if all(len(shape) in (0, len(result)) for shape in shapes) else None
    if name in (*REDUCTIONS, "squeeze", "unstack") and name != "dot_general":
        removed = settings.get("axes", settings.get("dimensions", [settings.get("axis")]))
        return [_others(shapes[0], removed)[axis]]
    match name:
        case "transpose":
            return [settings["permutation"][axis]]
        case "broadcast_in_dim":
            pairs = enumerate(zip(settings["broadcast_dimensions"], shapes[0], strict=True))
            return [next((i for i, pair in pairs if pair == (axis, result[axis])), None)]
        case "reshape" if settings["dimensions"] is None:
            for place, size in enumerate(shapes[0]):
                if math.prod(shapes[0][:place]) == math.prod(result[:axis]) and not size % layers:
                    return [place]
        case "concatenate" | "split" if axis != settings.get("dimension", settings.get("axis")):
            return same
        case "stack" if axis != settings["axis"]:
            return [axis - (axis > settings["axis"])] * len(shapes)
        case "pad" if not any(settings["padding_config"][axis]):
            return same
        case "slice" if same == [axis]:
            return same
        case "dot_general":
            (left_sum, right_sum), (left_batch, right_batch) = settings["dimension_numbers"]
            of_result: list[Axes] = [
                *map(list, zip(left_batch, right_batch, strict=True)),
                *([i, None] for i in _others(shapes[0], (*left_sum, *left_batch))),
                *([None, i] for i in _others(shapes[1], (*right_sum, *right_batch))),
            ]
            return of_result[axis]
    return None


def _others(shape: Sequence[int], axes: Sequence[int]) -> list[int]:
    return [axis for axis in range(len(shape)) if axis not in axes]


def on_one_layer(
    equation: core.JaxprEqn, inputs: Sequence[Array], axis: int, index: Array, layers: int
) -> list[Array]:
    """The part of the equation's results that belongs to layer `index`, from such operands."""
    settings = dict(equation.params)
    for name in settings.keys() & {"shape", "new_sizes", "limit_indices"}:
        settings[name] = _one_layer(settings[name], axis, layers)
    results = replay.bind(equation.replace(params=settings), inputs)
    for result, whole in zip(results, equation.outvars, strict=True):
        assert result.shape == _one_layer(shape_of(whole), axis, layers), equation
    if equation.primitive.name == "iota" and settings["dimension"] == axis:
        # This gives each layer the rounding noise that it has in the usual step.
        start = lax.convert_element_type(index * settings["shape"][axis], settings["dtype"])
        return [results[0] + start]
    return results


def _one_layer(shape: Sequence[int], axis: int, layers: int) -> tuple[int, ...]:
    return (*shape[:axis], shape[axis] // layers, *shape[axis + 1 :])
