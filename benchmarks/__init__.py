"""Each module is one command, which prints Markdown tables. docs/performance.md has the method."""
