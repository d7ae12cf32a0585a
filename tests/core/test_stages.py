"""The stage contract: every stage, format and dtype against float64, and mistakes in a stage."""

import functools
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import adam_jax
from adam_jax import Decay, Mean, MeanSquare, Scalar, Slot, Stage
from tests import reference
from tests.helpers import FORMATS, noisy, relative_error, run, state_bytes, types


class QuasiHyperbolic(Stage):
    b1: Decay
    b2: Decay
    blend: Scalar

    slots = {"mu": Mean("b1"), "nu": MeanSquare("b2", bounds="mu")}
    elementwise = True

    def update(self, g, old, at):
        new = at.keep(mu=self.b1.average(old.mu, g), nu=self.b2.average(old.nu, adam_jax.abs2(g)))
        m = self.blend * new.mu / self.b1.correction + (1 - self.blend) * g
        return m / self.b2.root(new.nu / self.b2.correction)


def quasi_hyperbolic(g):
    return 0.7 * reference.adam(g, eps=0) + 0.3 * reference.adam(g, b1=0, eps=0)


def chained(*stages):
    return lambda rate, **options: adam_jax.chain(
        *stages, adam_jax.scale_by_learning_rate(rate), **options
    )


RATE = 1e-3
# How to make each, its reference, and its bytes of state in "16bit" and, if it has that, "8bit".
CASES = {
    "adam": (adam_jax.adam, reference.adam, 4, 2),
    "adamax": (adam_jax.adamax, reference.adamax, 4, 2),
    "radam": (adam_jax.radam, reference.radam, 4, 2),
    "lamb": (adam_jax.lamb, lambda g: reference.lamb(g, np.full(len(g[0]), 1 / 8), RATE), 4, 2),
    "lp_adam": (
        functools.partial(adam_jax.lp_adam, p=3),
        functools.partial(reference.lp_adam, p=3),
        4,
        None,
    ),
    "amsgrad": (adam_jax.amsgrad, reference.amsgrad, 6, None),
    "adabelief": (adam_jax.adabelief, reference.adabelief, 4, None),
    "lion": (functools.partial(adam_jax.lion, weight_decay=0), reference.lion, 2, None),
    "rmsprop": (adam_jax.rmsprop, reference.rmsprop, 2, None),
    "centered": (
        functools.partial(adam_jax.rmsprop, centered=True),
        functools.partial(reference.rmsprop, centered=True),
        4,
        None,
    ),
    "momentum": (
        functools.partial(adam_jax.sgd, momentum=0.5),
        functools.partial(reference.sgd, momentum=0.5),
        2,
        None,
    ),
    "a user's": (chained(QuasiHyperbolic(0.9, 0.999, 0.7)), quasi_hyperbolic, 4, 2),
    "two with state": (
        chained(adam_jax.scale_by_adam(), adam_jax.scale_by_adamax()),
        lambda g: reference.adamax(reference.adam(g)),
        8,
        4,
    ),
}


@pytest.mark.parametrize("state_format", FORMATS)
@pytest.mark.parametrize("name", CASES)
@pytest.mark.sweep(9)
def test_conformance(name, state_format, either_arithmetic):
    make, expected, *sizes = CASES[name]
    size = dict(zip(("16bit", "8bit"), sizes, strict=True)).get(state_format, 0)
    if size is None:
        with pytest.raises(ValueError, match=r'"8bit" cannot hold the stage \w+.*"16bit"'):
            make(RATE, state_format=state_format)
        return
    tx, series = make(RATE, state_format=state_format), jnp.bfloat16(noisy(100, 4096, mean=0.5))
    params = {dtype: jnp.full(4096, 1 / 8, dtype) for dtype in ("float32", "bfloat16", "float16")}
    updates, _, state = run(tx, {dtype: series.astype(dtype) for dtype in params}, params)
    assert types(state) == types(tx.init(params))
    assert not size or state_bytes(tx, params) == size * 3 * 4096

    exact = -RATE * expected(np.float64(series))
    # A sign flips whole, where the blend that it is taken of is near zero.
    tolerance = {"16bit": 0.1 if name == "lion" else 0.025, "8bit": 0.25}.get(state_format, 3e-4)
    assert relative_error(np.float64(updates["float32"]), exact) < tolerance
    for dtype in params:
        gain = (np.float64(updates[dtype]) * exact).sum() / (exact**2).sum()
        assert abs(gain - 1) < (0.04 if state_format == "8bit" else 0.01), dtype


def test_a_stage_works_in_optax_chain_and_its_state_can_be_pickled():
    stage = adam_jax.transformation(QuasiHyperbolic(0.9, 0.999, 0.7))
    updates, _, state = run(optax.chain(stage, optax.scale(2.0)), noisy(20))
    assert relative_error(updates, 2 * quasi_hyperbolic(noisy(20))) < 3e-6
    assert pickle.loads(pickle.dumps(state))[0]._fields == ("count", "mu", "nu")
    assert pickle.loads(pickle.dumps(stage)) == stage


def test_a_stage_gets_range_checks_and_a_limit_on_its_gradients():
    with pytest.raises(ValueError, match=r"b2 must be in \[0, 1\)"):
        QuasiHyperbolic(0.9, 1.0, 0.7)
    with pytest.raises(ValueError, match="blend must be in"):
        QuasiHyperbolic(0.9, 0.999, -1)
    updates, _, _ = run(adam_jax.chain(QuasiHyperbolic(0.9, 0.999, 0.7)), np.float32([1e30]))
    np.testing.assert_allclose(updates, 1, rtol=1e-5)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"update": Stage.update}, "must define update"),
        ({"__annotations__": {"b1": list}}, "annotate b1 as Decay"),
        ({"slots": ("mu",)}, "slots in a dict"),
        ({"slots": {"mu": Mean}}, "needs a Mean, MeanSquare, Norm or Slot as 'mu'"),
        ({"slots": {"count": Slot()}}, "cannot call a slot 'count'"),
        ({"slots": {"mu": Mean("beta")}}, "no Decay field 'beta'"),
        ({"slots": {"nu": MeanSquare("b1", bounds="m")}}, "no Mean slot 'm'"),
    ],
)
def test_a_mistake_in_the_declaration(body, message):
    good = {"__annotations__": {"b1": Decay}, "update": lambda self, g, old, at: g}
    with pytest.raises(TypeError, match=f"Stage Mine .*{message}"):
        type("Mine", (Stage,), good | body)(0.9)


@pytest.mark.parametrize(
    "update",
    [
        lambda self, g, old, at: g,
        lambda self, g, old, at: at.keep(other=g).other,
        lambda self, g, old, at: at.keep(total=g.sum()).total + g,
        lambda self, g, old, at: at.keep(total=at.keep(total=g).total).total,
        lambda self, g, old, at: at.keep(total=g),
    ],
)
def test_a_mistake_in_update(update):
    stage = type("Mine", (Stage,), {"slots": {"total": Slot()}, "update": update})()
    with pytest.raises(TypeError, match=r"Mine.update must pass each of its slots \['total'\]"):
        jax.eval_shape(lambda: run(adam_jax.chain(stage), noisy(1)))


@pytest.mark.parametrize(("state_format", "tolerance"), [("16bit", 0.01), ("8bit", 0.2)])
def test_packed_slots_may_be_kept_one_at_a_time(state_format, tolerance):
    class Apart(QuasiHyperbolic):
        def update(self, g, old, at):
            mu = at.keep(mu=self.b1.average(old.mu, g)).mu
            nu = at.keep(nu=self.b2.average(old.nu, g * g)).nu
            return (mu / self.b1.correction) / self.b2.root(nu / self.b2.correction)

    grads, tx = noisy(20, 1024), adam_jax.chain(Apart(0.9, 0.999, 1), state_format=state_format)
    assert relative_error(run(tx, grads)[0], reference.adam(grads)) < tolerance


def test_a_state_type_with_more_than_a_count_and_the_slots_is_refused():
    class Scaled(QuasiHyperbolic):
        def blank_state(self):
            return optax.ScaleByAdamState(5.0, None, None)

    with pytest.raises(TypeError, match="Scaled.blank_state must return"):
        adam_jax.chain(Scaled(0.9, 0.999, 1)).init(1.0)
