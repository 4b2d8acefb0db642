"""Events, from their emitters to their handlers."""
