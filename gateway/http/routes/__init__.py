"""Thin routes. Each module has a `make_router`, which is given the parts that its routes use."""
