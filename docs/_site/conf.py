"""Sphinx's settings. The source directory is the repository root, so relative links work as is."""

import sys
from pathlib import Path

from cavia_jax import __version__

sys.path.insert(0, str(Path(__file__).parent))

project = "cavia_jax"
release = __version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "generated_reference"]

root_doc = "docs/index"
include_patterns = [
    "README.md",
    "CHANGELOG.md",
    "CONTRIBUTING.md",
    "docs/**",
    "cavia_jax/*/*_model/README.md",
]
exclude_patterns = [".*", "build", "data", "models", "out", "runs"]
myst_heading_anchors = 3
highlight_language = "text"
smartquotes = False  # they would turn the two hyphens of a flag into a dash

default_role = "code"
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True
napoleon_use_ivar = True
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_show_copyright = False
html_extra_path = ["index.html"]
