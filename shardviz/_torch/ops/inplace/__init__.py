"""Views and in-place writes, with torch's values and the destination's sharding."""
