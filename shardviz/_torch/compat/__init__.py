"""This package's uses of other libraries' private names."""
