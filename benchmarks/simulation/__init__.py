"""A fast model of engines and agents, which drives the real scheduler."""
