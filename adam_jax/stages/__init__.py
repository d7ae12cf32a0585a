"""The maths: each stage is a rule on one leaf, in float32 or wider.

They write `x * (1 / c)` for a scalar c, as `x / c` would be a slow division for each element.
"""
