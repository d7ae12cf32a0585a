"""A training step that updates each layer inside the backward pass."""
