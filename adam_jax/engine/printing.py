"""Makes an optimizer print as the call that made it."""

import functools
from collections.abc import Callable

from adam_jax.engine.transformation import Transformation


def _call_text(name: str, args: tuple[object, ...], kwargs: dict[str, object]) -> str:
    arguments = [*map(repr, args), *(f"{key}={value!r}" for key, value in kwargs.items())]
    return f"adam_jax.{name}({', '.join(arguments)})"


def printable[**Arguments](
    make: Callable[Arguments, Transformation],
) -> Callable[Arguments, Transformation]:
    """Makes a public function's result remember the call, for `repr`."""

    @functools.wraps(make)
    def remembering(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Transformation:
        made = make(*args, **kwargs)
        made.init.call = functools.partial(_call_text, remembering.__name__, args, kwargs)
        return made

    return remembering
