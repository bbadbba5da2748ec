"""Where ids come from: the `Engine` interface, and an adapter for each kind of engine."""
