"""HTTP: thin routes, the wire formats, and the sinks that write them."""
