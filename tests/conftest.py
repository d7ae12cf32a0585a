import collections
import gc
import os
from pathlib import Path

import jax
import pytest
from hypothesis import settings

# Most of the tests' time goes to compiling, and each worker has one core.
os.environ.setdefault(
    "XLA_FLAGS", "--xla_backend_optimization_level=1 --xla_cpu_parallel_codegen_split_count=1"
)
# Tests, workers and later runs share each compiled step. Its key is the program and XLA's version.
jax.config.update("jax_compilation_cache_dir", str(Path(__file__).parents[1] / "build/xla"))
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
gc.set_threshold(100_000, 50, 100)  # Tracing makes many small objects.
jax.config.update("jax_num_cpu_devices", 8)
settings.register_profile("quick", derandomize=True, max_examples=20, deadline=None, database=None)
settings.load_profile("quick")
OTHER_TRACES = jax.make_user_context(False)  # Under it, jit reuses no trace from outside.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a test that is marked `sweep(n)`, every n-th case is quick and the others are slow."""
    cases = collections.Counter()
    for item in items:
        if (sweep := item.get_closest_marker("sweep")) and not item.get_closest_marker("slow"):
            if cases[item.function] % sweep.args[0]:
                item.add_marker("slow")
            cases[item.function] += 1


@pytest.fixture(params=["cpu", "default"])
def either_arithmetic(request, monkeypatch):
    """Runs a test with the CPU's branch of each `platform_dependent`, and with a GPU's."""
    if request.param == "cpu":
        yield
        return
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *x, default, **_: default(*x))
    with OTHER_TRACES(True):
        yield


@pytest.fixture(params=["custom_jvp3", "custom_vjp3", "remat3"])
def each_next_default(request):
    """Turns on, one at a time, what later releases of JAX will do by default."""
    before = getattr(jax.config, name := f"jax_{request.param}")
    jax.config.update(name, True)
    yield
    jax.config.update(name, before)


@pytest.fixture
def x64():
    with jax.enable_x64():
        yield


@pytest.fixture
def nnx():
    """Imported late, so that `-k 'not nnx'` runs on a jax that is too new for NNX."""
    from flax import nnx

    return nnx
