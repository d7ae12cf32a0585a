"""The maths: each stage is a rule on one leaf, in float32 or wider.

They write `x * (1 / c)` for a scalar c, as with `x / c` a CPU would divide each element,
unless c is a constant.
"""
