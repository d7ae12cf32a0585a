"""Composing stages: `chain`, and `transformation` for a stage of your own."""

import dataclasses
from typing import Literal

import optax

from adam_jax.engine.foreign import Foreign
from adam_jax.engine.pipeline import Part, Parts, Pipeline
from adam_jax.engine.printing import printable
from adam_jax.engine.stage_part import StagePart
from adam_jax.engine.transformation import (
    Transformation,
    from_pipeline,
    from_stages,
    pipeline_of,
)
from adam_jax.features.master import Master
from adam_jax.stages.base import Stage
from adam_jax.storage.formats import StateFormat, check_name
from adam_jax.storage.writers import PassOn, Stochastic


@printable
def chain(
    *parts: optax.GradientTransformation | optax.MultiSteps | Stage,
    state_format: StateFormat = "auto",
    master_bits: Literal[24, 32] | None = None,
    offload: bool = False,
    skip_nonfinite: bool = False,
) -> Transformation:
    """`optax.chain`, in which everything runs in float32 or wider and weights are rounded last.

    Make it the outermost part of the optimizer, with wrappers such as `optax.MultiSteps` inside.
    On float32 weights it has the results and the state of `optax.chain`.

    Args:
        *parts: Our stages and optimizers, any Optax transformation, or a `Stage` of your own.
        state_format: How to store the state of each part that has not been given a format.
            `"auto"` follows Optax, except that float16 weights get float32 state. `"float32"`
            never goes below that. `"16bit"` stores every parameter-shaped array in 16 bits.
            `"8bit"` applies to our stages, in any wrapper, and is `"16bit"` for Optax's own state.
            `"4bit"` is for `factored_adamw`.
        master_bits: Keep the bits below each 16-bit weight in the state, for a master weight of
            24 or 32 bits. Updates are then float32, so add them with `optax.apply_updates`.
            Evaluate and export `master_weights`, as the 16-bit weights hide small changes.
        offload: Keep the state in the host's memory. Our stages fetch it leaf by leaf.
        skip_nonfinite: After a gradient with a NaN or an infinity, leave the weights and the state
            as they were. `optax.tree.get(state, "skipped_steps")` counts those steps.
    """
    check_name(state_format)
    writer = Stochastic() if master_bits is None else Master(bits=master_bits)
    pipeline = Pipeline(tuple(map(_parts_of, parts)), writer, bool(offload), bool(skip_nonfinite))
    flat = [part.in_format(state_format) for part in pipeline.flat]
    return from_pipeline(pipeline.with_parts(_placed(flat, place) for place in range(len(flat))))


@printable
def transformation(stage: Stage, *, state_format: StateFormat = "auto") -> Transformation:
    """Makes a `Stage` into an Optax transformation that emits float32, as `scale_by_adam` does.

    `chain` takes a stage as it is. This is for `optax.chain`, or for a format of the stage's own.
    """
    return from_stages(StagePart.of(stage, state_format), writer=PassOn())


def _parts_of(part: optax.GradientTransformation | optax.MultiSteps | Stage) -> Parts:
    if isinstance(part, Stage):
        return StagePart.of(part)
    if pipeline := pipeline_of(part):
        return pipeline.as_inner().parts
    if isinstance(part, type) or not (hasattr(part, "init") and hasattr(part, "update")):
        raise TypeError(
            f"chain takes transformations, such as adam(1e-3), each as an argument of its own, "
            f"but got {part!r}."
        )
    takes_extra_args = isinstance(part, optax.GradientTransformationExtraArgs | optax.MultiSteps)
    return Foreign(part.init, part.update, takes_extra_args)


def _placed(parts: list[Part], place: int) -> Part:
    """The part at `place`, once its stage has seen the others."""

    def stages(some: list[Part]) -> list[Stage | None]:
        return [stage for part in some for stage in _stages_of(part)]

    if not isinstance(part := parts[place], StagePart):
        return part
    stage = part.stage.between(stages(parts[:place]), stages(parts[place + 1 :]))
    return dataclasses.replace(part, stage=stage, sees_gradient=place > 0)


def _stages_of(part: Part) -> list[Stage | None]:
    return [*filter(None, (part.stage, part.correction))] if isinstance(part, StagePart) else [None]
