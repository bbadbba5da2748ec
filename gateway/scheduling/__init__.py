"""Which engine gets a request. Nothing here does I/O."""
