"""Training on real data, and the Adam paper's experiments. Needs the `paper` extra."""


class InputError(Exception):
    """A fault that the user can mend. The message is one line, with the cause and remedy."""
