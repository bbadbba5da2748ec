"""Nanoseconds for one streamed token in `detok` and in the tokenizers library.

python -m benchmarks.detokenizer [--tokenizer NAME ...] [--other-python PATH]

tokenizers 1.0 cannot be installed beside transformers, so `--other-python` names an interpreter
that has it. That interpreter runs this file's `step_time` and nothing else of ours.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path


def best(run, count):
    times = []
    for _ in range(7):
        start = time.process_time()
        run()
        times.append(time.process_time() - start)
    return min(times) / count * 1e9


def step_time(definition, ids):
    import tokenizers

    tokenizer = tokenizers.Tokenizer.from_str(definition)
    if tokenizers.__version__.startswith("0."):

        def run():
            step = tokenizers.decoders.DecodeStream(skip_special_tokens=True).step
            for token_id in ids:
                step(tokenizer, token_id)

        return best(run, len(ids))
    compiled = tokenizer.compile()
    return best(lambda: feed(compiled.decode_stream(skip_special_tokens=True).step, ids), len(ids))


def feed(push, ids):
    for token_id in ids:
        push(token_id)


def main():
    from transformers import AutoTokenizer

    from benchmarks.load import table
    from benchmarks.texts import KINDS, text
    from detok import Tokenizer
    from harness.servers import MODEL

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokenizer", nargs="+", default=[MODEL])
    parser.add_argument("--other-python")
    options = parser.parse_args()

    def other_time(definition, ids):
        with tempfile.NamedTemporaryFile("w") as file:
            json.dump([definition, ids], file)
            file.flush()
            return float(
                subprocess.check_output([options.other_python, "-I", __file__, "--job", file.name])
            )

    def our_time(tokenizer, ids, **options):
        return best(lambda: feed(tokenizer.stream(**options).push, ids), len(ids))

    rows, strays = [], []
    for name in options.tokenizer:
        tokenizer = Tokenizer.load(name)
        definition = AutoTokenizer.from_pretrained(name).backend_tokenizer.to_str()
        for kind in KINDS:
            ids = tokenizer.encode(text(60_000, kind))
            ours = our_time(tokenizer, ids)
            peers = [step_time(definition, ids)]
            peers += [other_time(definition, ids)] if options.other_python else []
            stops = our_time(tokenizer, ids, stop=["\nQ: ?", "the end!?"])
            cells = [f"{peer:.0f} ({peer / ours:.1f}x)" for peer in peers]
            rows.append([f"{Path(name).name}, {kind}", f"{ours:.0f}", f"{stops:.0f}", *cells])
        stray = [tokenizer.byte_ids[0x80]]
        strays.append(
            [Path(name).name, *(f"{our_time(tokenizer, stray * n):.0f}" for n in (10**4, 10**5))]
        )
    peers = ["tokenizers 0.23", *["tokenizers 1.0"] * bool(options.other_python)]
    table(["ns for a token", "detok", "with two stops", *peers], rows)
    table(["ns for a stray byte", "of 10,000", "of 100,000"], strays)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--job"]:
        print(step_time(*json.loads(Path(sys.argv[2]).read_text())))
    else:
        main()
