"""HTTP: connections, keys, the sinks that send replies, and thin routes."""
