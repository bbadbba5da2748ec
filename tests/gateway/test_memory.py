import platform
import subprocess
import sys

import pytest

FREE_ALL_BUT_THE_LAST = """
import psutil
from gateway.server.memory import map_large_buffers

bytearray(20 << 20)  # Once it has freed this, glibc keeps smaller ones in its heap.
map_large_buffers()
before = psutil.Process().memory_info().rss
bodies = [bytearray(8 << 20) for _ in range(12)]
del bodies[:-1]
print((psutil.Process().memory_info().rss - before) >> 20)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="It is about glibc's heap")
def test_a_large_buffer_goes_back_as_soon_as_it_is_freed():
    assert int(subprocess.check_output([sys.executable, "-c", FREE_ALL_BUT_THE_LAST])) < 20
