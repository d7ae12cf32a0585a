"""Moving state between formats, optimizers and models."""
