"""Each is run from the checkout, as in `python -m benchmarks.speed`."""
