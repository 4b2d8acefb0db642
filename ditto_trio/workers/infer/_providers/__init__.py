"""The HTTP providers: one exchange, and a module for each vendor's format. Loaded on first use."""

from ._endpoint import Endpoint

__all__ = ["Endpoint"]
