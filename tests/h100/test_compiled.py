"""What XLA makes of a step for an H100. `make test-compiled` runs these, with no GPU."""

import jax
import optax
import pytest

import adam_jax
from benchmarks import h100, recipes
from benchmarks.compiled import count, peak_bytes, report, shapes


def per_parameter(recipe, state_format, dtype, tree="one leaf"):
    params = shapes(tree, dtype)
    found, size = report(recipes.make(recipe, state_format, 1e-3), params), count(params)
    counts = ("bytes_moved", "instructions", "temporary_bytes")
    return found._replace(**{name: getattr(found, name) / size for name in counts})


@pytest.mark.parametrize("recipe", ["adamw", "stages"])
@pytest.mark.parametrize(
    ("dtype", "state_format", "least_bytes"),
    [
        ("float32", "auto", 28),
        ("float32", "16bit", 20),
        ("float32", "8bit", 16),
        ("bfloat16", "auto", 14),
        ("bfloat16", "8bit", 10),
    ],
)
def test_one_pass_over_the_least_bytes(recipe, dtype, state_format, least_bytes):
    found = per_parameter(recipe, state_format, dtype)
    assert found.bytes_moved == pytest.approx(least_bytes, abs=0.02)
    assert found.temporary_bytes < 0.02


@pytest.mark.parametrize(("state_format", "instructions"), [("auto", 80), ("8bit", 104)])
def test_leaves_are_not_merged_into_one_kernel(state_format, instructions):
    found = per_parameter("adamw", state_format, "bfloat16", "96 leaves")
    assert found.registers <= 64
    assert found.instructions <= instructions


@pytest.mark.parametrize(
    ("recipe", "state_format", "least_bytes"),
    [
        ("finite", "auto", 16),
        ("master", "8bit", 12),
        ("foreign", "auto", 14),
        ("average", "auto", 22),
    ],
)
def test_chains_have_no_temporary(recipe, state_format, least_bytes):
    found = per_parameter(recipe, state_format, "bfloat16")
    assert found.bytes_moved == pytest.approx(least_bytes, abs=0.02)
    assert found.temporary_bytes < 0.02


@pytest.mark.parametrize(("state_format", "size"), [("float32", 8), ("8bit", 2)])
def test_an_offloaded_step_holds_two_leaves_at_most(state_format, size):
    parts = optax.clip_by_global_norm(1.0), adam_jax.adamw(1e-3)
    tx, leaf = (
        adam_jax.chain(*parts, state_format=state_format, offload=True),
        shapes("one leaf", "bfloat16"),
    )
    params, state = h100.arguments(tx, [leaf] * 12)
    memory = h100.compile_step(recipes.step_of(tx), params, state, params).memory_analysis()
    assert memory.host_argument_size_in_bytes == 12 * size * leaf.size
    assert memory.temp_size_in_bytes < 2.01 * size * leaf.size
    assert jax.jit(tx.init).lower(params).compile().memory_analysis().output_size_in_bytes < 1024


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("state_format", ["auto", "16bit", "8bit"])
def test_a_row_update_has_no_temporary_as_large_as_the_table(state_format, dtype):
    tx, table = (
        adam_jax.adamw(1e-3, state_format=state_format),
        jax.ShapeDtypeStruct((10**6, 32), dtype),
    )
    batch = h100.placed(
        (jax.ShapeDtypeStruct((4096, 32), dtype), jax.ShapeDtypeStruct((4096,), "i"))
    )

    def step(table, state, grads, rows):
        return recipes.step_of(tx)(table, state, grads, rows=rows)

    compiled = h100.compile_step(step, *h100.arguments(tx, table), *batch)
    assert compiled.memory_analysis().temp_size_in_bytes < table.size // 4


@pytest.mark.parametrize(
    ("set_up", "gigabytes"),
    [
        ("in backward, 8bit", 29),
        ("in backward, 8bit, max_norm", 29),
        ("in backward, 8bit, accumulated", 43),
        ("in backward, max_norm, float32 state, 32 master bits, offloaded", 17),
        # This one also needs the constraint on the stacks' layout.
        ("in backward, factored 4bit, max_norm", 19),
        ("in backward, 8bit, clipped", 28.5),
        ("in backward, factored 4bit, clipped", 18.5),
        pytest.param("in backward, 8bit, clipped, unrolled", 28.5, marks=pytest.mark.slow),
        pytest.param("in backward, factored 4bit, clipped, unrolled", 18.5, marks=pytest.mark.slow),
        ("8bit, clipped and skipping", 42),
    ],
)
def test_the_peak_of_a_whole_7b_step(set_up, gigabytes):
    assert peak_bytes(set_up) < gigabytes * 1e9


@pytest.mark.parametrize("columns", [4096, 32_000])
def test_a_factored_step_reads_the_gradient_three_times_and_stores_no_square(columns):
    tx = adam_jax.factored_adamw(1e-3, state_format="4bit")
    leaf = jax.ShapeDtypeStruct((4096, columns), "bfloat16")
    found = report(tx, leaf)
    assert found.instructions / leaf.size < 90
    # The means and their partial sums add a little. One more array would add at least a half.
    assert 11 <= found.bytes_moved / leaf.size < 11.1
    assert found.temporary_bytes / leaf.size < 0.02


def test_a_schedule_that_cannot_be_read_is_an_error(monkeypatch):
    monkeypatch.setattr(h100, "launches", lambda schedule: [])
    with pytest.raises(RuntimeError, match="Counted 0 instructions"):
        per_parameter("adamw", "auto", "float32")
