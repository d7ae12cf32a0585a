"""The maths: each stage is a rule on one leaf, in float32 or wider."""
