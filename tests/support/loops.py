import asyncio
import functools


def in_a_loop(test):
    """Lets a test be a coroutine function."""

    @functools.wraps(test)
    def run(*arguments, **fixtures):
        asyncio.run(asyncio.wait_for(test(*arguments, **fixtures), 600))

    return run
