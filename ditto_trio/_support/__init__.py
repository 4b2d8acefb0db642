"""Plumbing that several packages share. Nothing here is public."""
