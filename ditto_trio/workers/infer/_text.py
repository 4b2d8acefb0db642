"""Moved to `_support.messages`."""

from ditto_trio._support.messages import text_of as text_of
