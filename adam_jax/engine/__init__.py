"""Turns stages into Optax transformations, and owns everything that is not maths."""
