"""Moved to `_support.usage`."""

from ditto_trio._support.usage import cost_nothing as cost_nothing
from ditto_trio._support.usage import sum_usage as sum_usage
