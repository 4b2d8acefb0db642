"""What applications import in their own tests."""

__all__: list[str] = []
