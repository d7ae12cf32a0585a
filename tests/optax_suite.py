"""Runs one of Optax's own test modules, with our optimizers in place of its own."""

import importlib
import re
import sys
import unittest

import jax
import optax
from optax._src import alias

import adam_jax
from tests.helpers import OPTAX_NAMES

if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    for name in OPTAX_NAMES:
        setattr(optax, name, getattr(adam_jax, name))
        setattr(alias, name, getattr(adam_jax, name))
    module = importlib.import_module(f"optax._src.{sys.argv[1]}")
    groups = unittest.defaultTestLoader.loadTestsFromModule(module)
    available, chosen = [case for group in groups for case in group], {}
    for name in [*OPTAX_NAMES, "sgd_mom"]:
        pattern = re.compile(rf"opt_name='{name}'|ShardingTest.*_{name}$")
        chosen[name] = [case for case in available if pattern.search(case.id())]
    # The number of cases depends on the version of Optax, but each name must have some.
    untested = {name for name in OPTAX_NAMES if not chosen[name]}
    assert not untested or (module.__name__.endswith("sharding_test") and "adam" not in untested)
    suite = unittest.TestSuite(case for cases in chosen.values() for case in cases)
    sys.exit(not unittest.TextTestRunner().run(suite).wasSuccessful())
