"""The chaos benchmark, in small."""

import asyncio
import json

from benchmarks.chaos_weights import Findings, Plan, Scripted, Trial, stamped, start_gateway
from benchmarks.load import Reply


def test_no_stream_is_lost_and_no_id_mislabelled(stack, toy_folder, toy, tmp_path):
    plan = Plan(
        updates=3, streams=8, kill_every=2, interval=0.3, load_ms=100, step_ms=20, length=60
    )
    engines = [stack.enter_context(Scripted(toy_folder, toy, plan)) for _ in range(2)]
    gateway = stack.enter_context(start_gateway(engines)).ready()
    findings = asyncio.run(Trial(plan, [gateway], engines, tmp_path).run())
    assert (findings.lost, findings.wrong) == ([], 0)
    assert findings.mixed and findings.unknown < findings.ids


def test_it_finds_a_wrong_label_and_a_skipped_id():
    def check(*positions):
        spans = [
            {"version": "default", "start": 0, "end": 2},
            {"version": None, "start": 2, "end": 3},
        ]
        ids = [stamped(position, checkpoint) for checkpoint, position in enumerate(positions)]
        events = [{"token_ids": ids, "weight_versions": spans}, {"usage": {}}]
        chunks = [f"data: {json.dumps(event)}\n\n".encode() for event in events]
        findings = Findings()
        findings.check({"prompt": [9, 0], "max_tokens": 3}, Reply(0, 200, chunks=chunks))
        return len(findings.lost), findings.wrong, findings.unknown

    assert check(4, 5, 6) == (0, 1, 1)
    assert check(4, 6, 7) == (1, 0, 0)
