#!/usr/bin/env python3
"""Fine-tunes a model with tessera-train under mpirun and with PyTorch, and compares the two.

The losses must agree, and transformers must load the export and get the loss of its own
fine-tuned model from it, and the same tokens and chat template.
The exit status is 1 if anything differs.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

ROOT = Path(__file__).resolve().parent.parent
TOLERANCE = 1e-3
STEPS, BATCH, LENGTH, RATE = 5, 3, 47, 1e-4


def load(folder: Path) -> Any:
    """Without dropout."""
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def tokenize(folder: Path, text: str) -> tuple[list[int], Any]:
    """The ids, and the chat template."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer.encode(text), tokenizer.chat_template


def loss_at(model: Any, ids: list[int], step: int) -> torch.Tensor:
    starts = [(step * BATCH + row) * LENGTH for row in range(BATCH)]
    rows = torch.tensor([ids[start : start + LENGTH + 1] for start in starts])
    logits = model(rows[:, :-1]).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())


def train_with_pytorch(model: Any, ids: list[int]) -> list[float]:
    optimizer = torch.optim.AdamW(model.parameters())
    losses = []
    for step in range(STEPS):
        optimizer.param_groups[0]["lr"] = RATE * (step + 1) / STEPS
        loss = loss_at(model, ids, step)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def train_with_tessera(args: argparse.Namespace, mesh: str, export: Path) -> list[float]:
    flags = {"init": args.model, "text": args.text, "mesh": mesh, "export": export, "lr": RATE}
    flags |= {"steps": STEPS, "warmup": STEPS, "batch": BATCH, "length": LENGTH}
    command = ["mpirun", "-n", "2", args.program, "--in-order"]
    command += [f"--{name}={value}" for name, value in flags.items()]
    printed = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return [float(loss) for loss in re.findall(r"^step \d+ loss (\S+)$", printed, re.MULTILINE)]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a Hugging Face folder")
    parser.add_argument("--text", type=Path, default=ROOT / "docs/layouts.md")
    parser.add_argument("--program", default=str(ROOT / "build/bin/tessera-train"))
    args = parser.parse_args()

    file = str(args.model / "tokenizer.json")
    text = args.text.read_text()
    ids = transformers.PreTrainedTokenizerFast(tokenizer_file=file).encode(text)
    model = load(args.model)
    wanted = train_with_pytorch(model, ids)
    after = loss_at(model, ids, STEPS).item()
    worst = 0.0
    for mesh in ("tp=2", "fsdp=2"):
        with tempfile.TemporaryDirectory() as export:
            got = train_with_tessera(args, mesh, Path(export))
            exported = abs(loss_at(load(Path(export)), ids, STEPS).item() - after)
            if tokenize(Path(export), text) != tokenize(args.model, text):
                sys.exit(f"{mesh}: the export has another tokenizer or chat template")
        losses = max(abs(a - b) for a, b in zip(got, wanted, strict=True))
        print(f"{mesh}: the losses differ by {losses:.1e}, the export's next by {exported:.1e}")
        worst = max(worst, losses, exported)
    return int(worst > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
