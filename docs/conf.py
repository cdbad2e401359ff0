from importlib import metadata

project = "axialformer"
release = metadata.version(project)
copyright = "2027, the axialformer authors"

extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
exclude_patterns = ["_build", "_results/*.md"]
myst_heading_anchors = 2
autodoc_member_order = "bysource"
autodoc_typehints = "none"
html_theme = "furo"
