"""Follows the sharding through a compiled program, op by op."""
