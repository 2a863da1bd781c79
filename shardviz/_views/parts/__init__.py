"""The blocks that several pages share."""
