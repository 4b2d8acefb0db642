"""Seeing a run: Mermaid diagrams, saved records, and the HTML timeline."""

from ._json import dump_record, load_record
from ._mermaid import render_mermaid
from ._timeline import render_timeline

__all__ = ["dump_record", "load_record", "render_mermaid", "render_timeline"]
