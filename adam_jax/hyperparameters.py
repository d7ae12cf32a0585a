"""Range checks for hyperparameters. Traced values cannot be read, so they pass unchecked."""

from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from adam_jax.storage.dtypes import is_narrow

Number: TypeAlias = Any  # A Python number, an array or a tracer.

_RANGES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "[0, 1)": lambda x: (x >= 0) & (x < 1),
    "[0, 1]": lambda x: (x >= 0) & (x <= 1),
    "[0, inf)": lambda x: (x >= 0) & (x < np.inf),
    "[1, inf)": lambda x: (x >= 1) & (x < np.inf),
    "(-inf, inf)": np.isfinite,
}


def checked(name: str, value: Number, allowed: str = "[0, inf)") -> Number:
    """Returns `value`, as a Python float if it is a concrete scalar."""
    if isinstance(value, jax.core.Tracer):
        return value
    array = np.asarray(value)
    if not (jnp.issubdtype(array.dtype, jnp.floating) or array.dtype.kind in "iu"):
        raise TypeError(f"{name} must be a real number in {allowed}, but got {value!r}.")
    array = array.astype(np.float64)
    if not _RANGES[allowed](array).all():
        raise ValueError(f"{name} must be in {allowed}, but got {name}={value}.")
    return array if array.ndim else float(array)


def checked_decay(name: str, value: Number, allowed: str = "[0, 1)") -> Number:
    """Also refuses 16-bit values, in which 0.999 has already become 1."""
    if hasattr(value, "dtype") and is_narrow(value.dtype):
        raise ValueError(
            f"{name} is a {value.dtype} value, which is too coarse for a decay rate. Pass a "
            "Python float, or give optax.inject_hyperparams hyperparam_dtype=jnp.float32."
        )
    return checked(name, value, allowed)
