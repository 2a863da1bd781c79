"""Everything that creates or moves arrays."""
