"""How moments and weights are stored and rounded."""
