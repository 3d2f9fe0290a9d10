#!/usr/bin/env python3
"""estimates.py PLAN: the estimates of tessera-plan follow its dry runs and the papers' formulas."""

import json
import subprocess
import sys
import tempfile

CONFIG = {
    "model_type": "llama",
    "vocab_size": 256,
    "num_hidden_layers": 16,
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}


def plan(flags):
    with tempfile.NamedTemporaryFile("w", suffix=".json") as file:
        print(json.dumps(CONFIG), file=file, flush=True)
        command = [sys.argv[1], file.name, "--length", "2048", "--json", *flags.split()]
        return json.loads(subprocess.run(command, check=True, capture_output=True).stdout)


def check_near(what, found, wanted, share):
    assert abs(found / wanted - 1) <= share, f"{what}: {found} is not within {share} of {wanted}"


# A ranking is put together from short samples, and one mesh without stages is dry-run whole.
job = "--ranks 16 --batch 256"
ranking = plan(f"{job} --top 1000")
assert [row["step_seconds"] for row in ranking] == sorted(row["step_seconds"] for row in ranking)
assert any("pp=" in row["flags"] for row in ranking)
assert any("pp=" not in row["flags"] and "--micro-batches" in row["flags"] for row in ranking)
for row in ranking[:: len(ranking) // 12]:
    alone = plan(f"{job} {row['flags']}")
    assert alone["fits"] and alone["flags"] == row["flags"]
    check_near(row["flags"], row["step_seconds"], alone["step_seconds"], 0.03)
    check_near(row["flags"], row["peak_bytes"], alone["peak_bytes"], 0.03)

# The head is small, so the stages are alike.
whole = plan("--ranks 1 --mesh dp=1 --batch 16 --micro-batches 16")["step_seconds"]
staged = "--ranks 4 --mesh pp=4 --batch 16 --micro-batches 16 --schedule"
estimates = {
    name: plan(f"{staged} {name}") for name in ("gpipe", "1f1b", "interleaved", "zero-bubble")
}
for name, bubble in ("gpipe", 3), ("1f1b", 3), ("interleaved", 1.5), ("zero-bubble", 1):
    check_near(name, estimates[name]["step_seconds"], whole / 4 * (16 + bubble) / 16, 0.05)
assert estimates["gpipe"]["peak_bytes"] > 1.5 * estimates["1f1b"]["peak_bytes"]

# The same holds with experts, also where their loads are counted in a pass of their own.
CONFIG |= {"model_type": "mixtral", "intermediate_size": 4096, "output_router_logits": True}
job = "--ranks 8 --batch 64"
with_experts = [row for row in plan(f"{job} --top 1000") if "pp=" not in row["flags"]]
assert any("ep=" in row["flags"] and "--micro-batches" in row["flags"] for row in with_experts)
for row in with_experts[:: len(with_experts) // 6]:
    alone = plan(f"{job} {row['flags']}")
    check_near(row["flags"], row["step_seconds"], alone["step_seconds"], 0.03)
    check_near(row["flags"], row["peak_bytes"], alone["peak_bytes"], 0.03)
