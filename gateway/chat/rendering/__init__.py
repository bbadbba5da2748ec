"""From messages to the ids of a prompt."""
