"""Structural tags: xgrammar's grammars, written as JSON. Nothing here needs xgrammar itself."""
