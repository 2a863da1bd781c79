"""The uses of other libraries' private names that several packages share."""
