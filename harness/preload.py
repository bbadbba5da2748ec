"""What the process that `harness.forking` forks from has loaded. Nothing else may import this."""

import gc
import importlib
import os
import sys

# As `gateway.cli` does before it imports transformers.
sys.modules["torch"] = None
os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"

# Each gateway imports our own modules anew, from bytecode, as some draw random values at import.
sys.dont_write_bytecode = False
for name in (
    "gateway.cli",
    "gateway.server.lifecycle",
    "transformers.models.auto.tokenization_auto",
    "uvloop",
):
    importlib.import_module(name)
for name in [name for name in sys.modules if name.partition(".")[0] == "gateway"]:
    del sys.modules[name]

gc.collect()
gc.freeze()  # Or each gateway's first collection would copy every page.
