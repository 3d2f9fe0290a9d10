#!/usr/bin/env python3
"""attention_cases.py CONFORMANCE_FOLDER RUNNER [EVERY]: runs the attention cases in bfloat16 on
cuda and on the CPU, compares them, and checks that only the fused kernels ran."""

import gzip
import json
import subprocess
import sys
import tempfile
from pathlib import Path

folder, runner = Path(sys.argv[1]), sys.argv[2]
sys.dont_write_bytecode = True
sys.path.insert(0, str(folder))
import check  # noqa: E402

with gzip.open(folder / "cases" / "attention.jsonl.gz") as lines:
    cases = [json.loads(line) for line in lines]
for case in cases:
    for tensor in case["inputs"]:
        if tensor["dtype"] in check.TOLERANCE:
            tensor["dtype"] = "bfloat16"
requests = [
    check.make_request(f"{case['id']}#{number}", case, layout)
    for case in cases
    for number, layout in enumerate(case["layouts"])
][:: int(sys.argv[3]) if len(sys.argv) > 3 else 1]


def answers(device):
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "requests.jsonl")
        path.write_text("".join(json.dumps(request) + "\n" for request in requests))
        subprocess.run([runner, "--device", device, path, scratch], check=True)
        return [json.loads(line) for line in Path(scratch, "0.jsonl").read_text().splitlines()]


def fault(found, wanted):
    if error := found.get("error") or wanted.get("error"):
        return error
    calls = [rank["attention_calls"] for rank in found["ranks"].values()]
    if any(call["tiled"] for call in calls) or not any(call["fused"] for call in calls):
        return f"the ranks' calls went {calls}"
    for name, tensor in wanted["tensors"].items():
        values = found["tensors"][name]["values"]
        if difference := check.difference(values, tensor["values"], check.TOLERANCE["bfloat16"]):
            return f"{name}: {difference}"
    return None


failures = 0
for request, found, wanted in zip(requests, answers("cuda"), answers("cpu"), strict=True):
    if why := fault(found, wanted):
        print(f"FAILED {request['id']}: {why}")
        failures += 1
print(f"{len(requests) - failures} of {len(requests)} attention cases agree in bfloat16, fused")
sys.exit(1 if failures or not requests else 0)
