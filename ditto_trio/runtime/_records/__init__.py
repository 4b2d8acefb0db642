"""The record of a call, and what is said about it."""
