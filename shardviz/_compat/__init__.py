"""Every use of another library's private names, and all that differs between its versions."""
