"""Which spec each tensor gets. Nothing here moves an array."""
