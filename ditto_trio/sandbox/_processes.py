"""Moved to `_support.processes`."""

from ditto_trio._support.processes import *  # noqa: F403
