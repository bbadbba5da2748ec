"""Grammars for a whole reply in its family's markup: reasoning, then calls or a typed answer."""
