"""The registered workers, and the choice between them."""
