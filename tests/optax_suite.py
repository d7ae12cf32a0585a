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
    ours = re.compile(rf"ShardingTest|opt_name='({'|'.join(OPTAX_NAMES)}|sgd_mom)'")
    groups = unittest.defaultTestLoader.loadTestsFromModule(module)
    cases = [case for group in groups for case in group if ours.search(case.id())]
    unittest.TextTestRunner().run(unittest.TestSuite(cases))
