"""Standard output carries only the request log."""

import subprocess
import sys

SCRIPT = """
import os, subprocess
from gateway.serving.request_log import RequestLog, reserve_standard_output
reserve_standard_output()
log = RequestLog()
print("python", flush=True)
os.write(1, b"library\\n")
subprocess.run(["echo", "child"])
log.add({"status": 200})
log.close()
"""


def test_all_else_goes_to_standard_error():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ('{"status":200}\n', "python\nlibrary\nchild\n")


def test_it_may_be_closed():
    command = ["sh", "-c", 'exec "$@" >&-', "sh", sys.executable, "-c", SCRIPT]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "library\nchild\n")
