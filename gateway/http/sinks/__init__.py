"""A sink takes a generation's updates, and sends or keeps its reply."""
