"""Keeps all of a model's engines on the same weights, and carries a trainer's calls to them.

`board` holds the weights that the engines should have. `members` knows which engines serve and
which are out, and `versions` which weights are old. `keeper` brings the engines in line with the
board, and `operations` changes both.
"""
