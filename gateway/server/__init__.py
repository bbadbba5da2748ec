"""The process: how its parts are put together, and how it starts and ends."""
