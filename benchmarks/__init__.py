"""Run from the checkout: `python -m benchmarks.speed` and `python -m benchmarks.quality`."""
