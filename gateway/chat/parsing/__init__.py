"""From the ids and text of a reply to its parts: reasoning, text and tool calls."""
