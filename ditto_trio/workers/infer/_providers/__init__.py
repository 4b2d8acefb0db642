"""The configured providers: one HTTP exchange, and a module for each vendor's format. Loaded on first use."""

from ._http import HttpProvider

__all__ = ["HttpProvider"]
