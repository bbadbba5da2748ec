"""The tests of this folder use a gateway and engines in memory."""

from tests.support.memory_fixtures import *  # noqa: F403
