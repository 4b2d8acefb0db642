"""Graphs, worker definitions, options and ports: values, of which nothing runs."""
