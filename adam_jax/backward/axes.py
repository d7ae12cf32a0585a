"""Which operations can work on one layer at a time, and along which axes of their operands.

If n layers lie along an axis, layer i is the i-th of n equal and contiguous blocks of it. So they
still lie along the first axis after a stack has been flattened.
"""

import math
from collections.abc import Sequence

import jax
from jax import Array
from jax.extend import core

from adam_jax import replay
from adam_jax.replay import shape_of

# Where the layers lie in each operand. One that is the same for all layers has None.
type Axes = list[int | None]

ELEMENTWISE = {
    *("abs", "add", "add_any", "and", "atan", "atan2", "bitcast_convert_type", "cbrt", "ceil"),
    *("clamp", "complex", "conj", "convert_element_type", "copy", "cos", "div", "eq", "erf"),
    *("erf_inv", "exp", "exp2", "expm1", "floor", "ge", "gt", "imag", "integer_pow", "is_finite"),
    *("le", "log", "log1p", "log2", "logistic", "lt", "max", "min", "mul", "name", "ne", "neg"),
    *("nextafter", "not", "one_minus_square", "or", "pow", "real", "reduce_precision", "rem"),
    *("reshard", "round", "rsqrt", "select_n", "sharding_constraint", "shift_left", "sign", "sin"),
    *("shift_right_arithmetic", "shift_right_logical", "sqrt", "square", "stop_gradient", "sub"),
    *("tanh", "xor"),
}
_ONE_FOR_EACH = {"device_put", "optimization_barrier"}  # They give a result for each operand.
REDUCTIONS = {"reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_prod", "reduce_sum"}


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
    if name in (*REDUCTIONS, "squeeze", "unstack"):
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
        start = jax.lax.convert_element_type(index * settings["shape"][axis], settings["dtype"])
        return [results[0] + start]
    return results


def _one_layer(shape: Sequence[int], axis: int, layers: int) -> tuple[int, ...]:
    return (*shape[:axis], shape[axis] // layers, *shape[axis + 1 :])
