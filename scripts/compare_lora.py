#!/usr/bin/env python3
"""Trains adapters on a JSONL file with tessera-train under mpirun and with PEFT, and compares them.

PEFT starts from the adapters that Tessera starts from. The losses must agree, and both the exported
adapter and the merged model must have the loss that Tessera reports. Otherwise the exit status
is 1.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

ROOT = Path(__file__).resolve().parent.parent
TOLERANCE = 1e-3
STEPS, RATE = 8, 1e-3
WORDS = ["harbour", "lantern", "meadow", "kettle", "orchard", "heron"]
ROWS = [{"prompt": f"Shout the word {word}:", "completion": f" {word.upper()}!"} for word in WORDS]


def load(folder: Path) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def loss_of_rows(model: Any, tokenizer: Any) -> torch.Tensor:
    """Each row on its own, so the reference has no packing."""
    total, count = torch.zeros(()), 0
    for row in ROWS:
        ids = [*tokenizer.encode(row["prompt"] + row["completion"]), tokenizer.eos_token_id]
        start = len(tokenizer.encode(row["prompt"]))
        logits = model(torch.tensor([ids[:-1]])).logits[0, start - 1 :]
        labels = torch.tensor(ids[start:])
        total = total + torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
        count += len(labels)
    return total / count


def train_with_peft(model: Any, tokenizer: Any) -> list[float]:
    """The steps' losses, and the loss after them."""
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    losses = []
    for step in range(STEPS):
        optimizer.param_groups[0]["lr"] = RATE * (step + 1) / STEPS
        loss = loss_of_rows(model, tokenizer)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return [*losses, loss_of_rows(model, tokenizer).item()]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a Hugging Face folder")
    parser.add_argument("--program", default=str(ROOT / "build/bin/tessera-train"))
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    # With this length, one row holds each example once.
    length = sum(len(tokenizer.encode(row["prompt"] + row["completion"])) for row in ROWS)

    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        data = scratch / "rows.jsonl"
        data.write_text("".join(json.dumps(row) + "\n" for row in ROWS))

        def train(**more: object) -> list[float]:
            flags = {"init": args.model, "data": data, "eval": data, "lora": 4, "lora-alpha": 8}
            flags |= {"batch": 1, "length": length, "lr": RATE, "warmup": STEPS}
            command = ["mpirun", "-n", "2", args.program, "--in-order"]
            command += [
                f"--{key.replace('_', '-')}={value}" for key, value in (flags | more).items()
            ]
            printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
            return [
                float(loss) for loss in re.findall(r"^(?:step|eval).* loss ([\d.]+)", printed, re.M)
            ]

        def adapted(folder: str) -> Any:
            return peft.PeftModel.from_pretrained(
                load(args.model), scratch / folder, is_trainable=True
            ).eval()

        train(steps=0, export_adapter=scratch / "start")
        wanted = train_with_peft(adapted("start"), tokenizer)
        print(f"PEFT's loss falls from {wanted[0]:.3f} to {wanted[-1]:.3f}")
        worst = 0.0
        for mesh in ("tp=2", "fsdp=2"):
            got = train(
                steps=STEPS, mesh=mesh, export=scratch / "merged", export_adapter=scratch / "end"
            )[1:]
            losses = max(abs(a - b) for a, b in zip(got, wanted, strict=True))
            adapter, merged = (
                abs(loss_of_rows(model, tokenizer).item() - got[-1])
                for model in (adapted("end"), load(scratch / "merged"))
            )
            print(
                f"{mesh}: losses differ by {losses:.1e}, the adapter's by {adapter:.1e}, "
                f"the merged model's by {merged:.1e}"
            )
            worst = max(worst, losses, adapter, merged)
    return int(worst > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
