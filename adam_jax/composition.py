"""Composing stages: `chain`, and `transformation` for a stage of your own."""

import dataclasses
from typing import Literal

import optax

from adam_jax.engine.foreign import Foreign
from adam_jax.engine.pipeline import Part, Parts, Pipeline, Stored, flat, rebuilt
from adam_jax.engine.transformation import (
    Transformation,
    from_pipeline,
    from_stages,
    pipeline_of,
    printable,
)
from adam_jax.stages.base import Stage
from adam_jax.storage.formats import Separate, StateFormat, check_name, choose_format
from adam_jax.storage.master import MASTER_STATES
from adam_jax.storage.writer import PASS_ON, Writer


@printable
def chain(
    *parts: optax.GradientTransformation | optax.MultiSteps | Stage,
    state_format: StateFormat = "auto",
    master_bits: Literal[24, 32] | None = None,
    offload: bool = False,
) -> Transformation:
    """`optax.chain`, in which everything runs in float32 or wider and weights are rounded last.

    Make it the outermost part of the optimizer, with wrappers such as `optax.MultiSteps` inside.
    On float32 weights it has the results and the state of `optax.chain`.

    Args:
        *parts: Our stages and optimizers, any Optax transformation, or a `Stage` of your own.
        state_format: How to store the state of each part that has not been given a format.
            `"auto"` follows Optax, except that float16 weights get float32 state. `"float32"`
            never goes below that. `"16bit"` stores every parameter-shaped array in 16 bits.
            `"8bit"` applies to our stages, and is `"16bit"` for Optax's parts and all they wrap.
        master_bits: Keep the bits below each 16-bit weight in the state, for a master weight of
            24 or 32 bits. Updates are then float32, so add them with `optax.apply_updates`.
        offload: Keep the state in the host's memory. Our stages fetch it leaf by leaf.
    """
    check_name(state_format)
    if master_bits is not None and master_bits not in MASTER_STATES:
        raise ValueError(f"master_bits must be 24, 32 or None, but got {master_bits!r}.")
    nested = tuple(map(_parts_of, parts))
    own = [_in_format(part, state_format) for part in flat(nested)]
    stages = [part.stage if isinstance(part, Stored) else None for part in own]
    placed = (
        dataclasses.replace(part, stage=part.stage.between(stages[:place], stages[place + 1 :]))
        if isinstance(part, Stored)
        else part
        for place, part in enumerate(own)
    )
    writer = Writer(master_bits=master_bits)
    return from_pipeline(Pipeline(rebuilt(nested, placed), writer, bool(offload)))


@printable
def transformation(stage: Stage, *, state_format: StateFormat = "auto") -> Transformation:
    """Makes a `Stage` into an Optax transformation that emits float32, as `scale_by_adam` does.

    `chain` takes a stage as it is. This is for `optax.chain`, or for a format of the stage's own.
    """
    return from_stages(Stored.of(stage, state_format), writer=PASS_ON)


def _parts_of(part: optax.GradientTransformation | optax.MultiSteps | Stage) -> Parts:
    if isinstance(part, Stage):
        return Stored.of(part)
    if pipeline := pipeline_of(part):
        if pipeline.writer.master_bits or pipeline.offload:
            raise ValueError(
                "master_bits and offload belong on the outermost chain. Move them there."
            )
        return pipeline.parts
    if isinstance(part, type) or not (hasattr(part, "init") and hasattr(part, "update")):
        raise TypeError(
            f"chain takes transformations, such as adam(1e-3), each as an argument of its own, "
            f"but got {part!r}."
        )
    takes_extra_args = isinstance(part, optax.GradientTransformationExtraArgs | optax.MultiSteps)
    return Foreign(part.init, part.update, takes_extra_args)


def _in_format(part: Part, name: StateFormat) -> Part:
    if isinstance(part, Foreign):
        return dataclasses.replace(part, state_format=name) if part.state_format == "auto" else part
    if part.format != Separate(tuple(part.stage.slots.items())):
        return part
    return dataclasses.replace(part, format=choose_format(part.stage, name))
