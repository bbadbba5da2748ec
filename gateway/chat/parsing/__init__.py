"""From the ids of a reply to its parts: reasoning, text and tool calls.

    ids -> parser.py -> marked text -> cursor.py -> a reader -> parts.py -> part events

A reader is a generator that follows one syntax from left to right, and yields when it needs more
text. It never sees where one token ends and the next starts, so a reply parses alike however it
arrives. `layout.py` reads a whole reply, and `json_calls.py` and `tag_calls.py` the calls in it.
"""
