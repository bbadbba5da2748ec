"""A chat, whatever protocol carries it: its messages, its prompt, and the parts of its reply."""
