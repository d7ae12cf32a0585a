"""Builds the manual as a site: `make docs`."""

import re

import adam_jax

project, release = "adam_jax", adam_jax.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
html_theme = "furo"
default_role = "code"
myst_heading_anchors = 3
autodoc_typehints = "none"


def show_equations_as_written(app, kind, name, member, options, lines):
    """In a docstring, an indented block after an empty line is an equation or an example."""
    lines[:] = re.sub(r"(?m)^(\S.*\n\n)(?=    \S)", r"\1::\n\n", "\n".join(lines)).split("\n")


def setup(app):
    app.connect("autodoc-process-docstring", show_equations_as_written, priority=400)
