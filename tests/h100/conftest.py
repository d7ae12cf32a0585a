import jax

# These tests read what the compiler dumps, and a cached program would dump nothing.
jax.config.update("jax_enable_compilation_cache", False)
