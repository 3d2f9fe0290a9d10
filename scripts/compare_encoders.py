#!/usr/bin/env python3
"""Compares tessera-encode with transformers, on every token's features in a padded batch.

The exit status is 1 if any differs by more than 1e-4.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

ROOT = Path(__file__).resolve().parent.parent
TOLERANCE = 1e-4
# The last is longer than the 128 positions beyond which T5 tells no distances apart.
TEXTS = [
    "A tensor is spread over a mesh of devices.",
    "Yes.",
    "Le café de Zoë, à São Paulo, sert une crème brûlée à 12 €.",
    " ".join(f"Rank {i} holds rows {3 * i} to {3 * i + 2} of the bias." for i in range(19)),
]


def ask_transformers(folder: Path) -> tuple[list[list[int]], list[torch.Tensor]]:
    """The ids of each text, and their features."""
    batch = transformers.AutoTokenizer.from_pretrained(folder)(
        TEXTS, padding=True, return_tensors="pt"
    )
    is_t5 = transformers.AutoConfig.from_pretrained(folder).model_type == "t5"
    kind = transformers.T5EncoderModel if is_t5 else transformers.AutoModel
    model = kind.from_pretrained(folder, dtype=torch.float32).eval()
    features = model(**batch).last_hidden_state
    seen = batch.attention_mask.bool()
    return (
        [row[own].tolist() for row, own in zip(batch.input_ids, seen, strict=True)],
        [row[own] for row, own in zip(features, seen, strict=True)],
    )


def distance(command: list[str], ids: list[list[int]], wanted: list[torch.Tensor]) -> float:
    rows = ",".join(" ".join(map(str, row)) for row in ids)
    with tempfile.TemporaryDirectory() as scratch:
        output = f"{scratch}/features"
        done = subprocess.run([*command, "--ids", rows, "--output", output], capture_output=True)
        if done.returncode != 0:
            sys.exit(f"{' '.join(command)} failed: {done.stderr.decode()}")
        found = load_file(output)["features"]
    gaps = [ours[: len(theirs)] - theirs for ours, theirs in zip(found, wanted, strict=True)]
    return float(torch.cat(gaps).abs().max())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", metavar="MODEL_DIR", nargs="+", type=Path)
    parser.add_argument("--mesh", action="append", help="in place of tp=1 and cp=2,tp=3")
    parser.add_argument("--program", type=Path, default=ROOT / "build/bin/tessera-encode")
    flags = parser.parse_args()
    if not flags.program.is_file():
        parser.error(f"there is no {flags.program}; build it with ./run build")
    for folder in flags.folders:
        if not (folder / "config.json").is_file():
            parser.error(f"{folder} has no config.json; give a Hugging Face model's folder")

    torch.set_grad_enabled(False)
    transformers.logging.disable_progress_bar()
    passed = True
    for folder in flags.folders:
        ids, wanted = ask_transformers(folder)
        lengths = [len(row) for row in ids]
        print(f"{folder}, rows of {lengths} tokens, transformers {transformers.__version__}")
        for mesh in flags.mesh or ["tp=1", "cp=2,tp=3"]:
            gap = distance([str(flags.program.resolve()), str(folder), "--mesh", mesh], ids, wanted)
            agrees = gap <= TOLERANCE
            print(f"  {mesh:<12} features differ by {gap:.1e}{'' if agrees else '; FAILED'}")
            passed &= agrees
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
