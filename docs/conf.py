"""Sphinx settings. The pages are Markdown that also reads well unbuilt."""

from docutils import nodes

project = "ditto_trio"
extensions = ["myst_parser", "sphinx.ext.autodoc"]
html_theme = "furo"
html_title = project
html_show_copyright = False
myst_heading_anchors = 3
default_role = "code"  # docstrings quote names in single backticks
autodoc_default_options = {"members": True, "imported-members": True, "undoc-members": True}
autodoc_member_order = "bysource"
autodoc_typehints_format = "short"
python_use_unqualified_type_names = True
python_maximum_signature_line_length = 100


def _unlink_builtin_type(app, doctree):
    """Keep `type[T]` in a signature from being linked to some class's field named `type`."""
    for reference in list(doctree.findall(lambda node: node.tagname == "pending_xref")):
        if reference["reftarget"] == "type":
            reference.replace_self(nodes.Text("type"))


def setup(app):
    """Be called by Sphinx, as for an extension."""
    app.connect("doctree-read", _unlink_builtin_type)
