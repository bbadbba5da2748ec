"""Where ids come from: one small protocol, its adapters, and the pool that holds them."""
