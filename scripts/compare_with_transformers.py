#!/usr/bin/env python3
"""Compares tessera-generate with transformers: token ids, logits, greedy tokens and their text.

The reference tokenizer is transformers' reader of tokenizer.json, which runs that file as it
stands. AutoTokenizer builds some tokenizers anew and can leave steps out; a note says where it
disagrees. The exit status is 1 if anything differs.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file

ROOT = Path(__file__).resolve().parent.parent
TOLERANCE = 1e-3
# Pythia's logits reach 1,000, where float32 itself is further than that from exact.
LARGE_LOGIT, RELATIVE_TOLERANCE = 100, 1e-4
NEW_TOKENS = 32
PROMPTS = [
    "Le café de Zoë, à São Paulo, sert une crème brûlée",
    "My favourite emoji are 🙂, 👩‍🚀 and 🇳🇴, because",
    "  Runs   of spaces,\ta tab\n\n    and numbers:   12  345 don't",
]


@dataclass
class Answer:
    ids: list[int]
    logits: torch.Tensor
    greedy: list[int]
    text: str


def ask_transformers(folder: Path, prompts: list[str]) -> list[Answer]:
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))
    automatic = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    answers = []
    for prompt in prompts:
        ids = tokenizer.encode(prompt)
        if automatic.encode(prompt) != ids:
            print(f"  note: AutoTokenizer departs from tokenizer.json on {prompt!r}")
        step = model(torch.tensor([ids]), use_cache=True)
        logits = step.logits[0]
        greedy: list[int] = []
        while len(greedy) < NEW_TOKENS:
            greedy.append(int(step.logits[0, -1].argmax()))
            step = model(torch.tensor([greedy[-1:]]), past_key_values=step.past_key_values)
        text = tokenizer.decode(greedy, clean_up_tokenization_spaces=False)
        answers.append(Answer(ids, logits, greedy, text))
    return answers


def ask_tessera(command: list[str], prompt: str) -> Answer:
    def output(*flags: str) -> str:
        whole = [*command, "--ignore-eos", f"--max-new-tokens={NEW_TOKENS}", *flags]
        done = subprocess.run(whole, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
        if done.returncode != 0:
            sys.exit(f"{' '.join(command)} ended with status {done.returncode}")
        return done.stdout.decode().removesuffix("\n")

    with tempfile.TemporaryDirectory() as scratch:
        text = output("--prompt", prompt, "--dump-logits", f"{scratch}/logits")
        dumped = load_file(f"{scratch}/logits")
    ids = dumped["input_ids"].tolist()
    greedy = output("--ids", "--prompt", " ".join(map(str, ids)))
    return Answer(ids, dumped["logits"], [int(word) for word in greedy.split()], text)


def compare(name: str, command: list[str], prompts: list[str], expected: list[Answer]) -> bool:
    faults = []
    distances = []
    for prompt, theirs in zip(prompts, expected, strict=True):
        ours = ask_tessera(command, prompt)
        for field in ("ids", "greedy", "text"):
            found, wanted = getattr(ours, field), getattr(theirs, field)
            if found != wanted:
                faults.append(f"{prompt!r}: {field} {found!r}, but transformers has {wanted!r}")
        comparable = ours.logits.shape == theirs.logits.shape
        distance = float((ours.logits - theirs.logits).abs().max()) if comparable else torch.inf
        distances.append(f"{distance:.1e}")
        largest = float(theirs.logits.abs().max())
        if not distance <= (RELATIVE_TOLERANCE * largest if largest > LARGE_LOGIT else TOLERANCE):
            faults.append(f"{prompt!r}: the logits differ by {distance:.1e}")
    verdict = "FAILED" if faults else f"same ids, {NEW_TOKENS} tokens and text"
    print(f"  {name:<12} logits differ by {', '.join(distances)}; {verdict}", flush=True)
    for fault in faults:
        print(f"    {fault}")
    return not faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folders", metavar="MODEL_DIR", nargs="+", type=Path)
    parser.add_argument("--prompt", action="append", help="in place of the built-in ones")
    parser.add_argument("--program", type=Path, default=ROOT / "build/bin/tessera-generate")
    parser.add_argument(
        "--mesh", help="run only this mesh of two ranks, such as ep=2, under mpirun"
    )
    flags = parser.parse_args()
    if not flags.program.is_file():
        parser.error(f"there is no {flags.program}; build it with ./run build")
    if not shutil.which("mpirun"):
        parser.error("there is no mpirun; install it with ./run install")
    for folder in flags.folders:
        if not (folder / "tokenizer.json").is_file():
            parser.error(f"{folder} has no tokenizer.json; give a Hugging Face model's folder")

    torch.set_grad_enabled(False)
    transformers.logging.disable_progress_bar()
    prompts = flags.prompt or PROMPTS
    passed = True
    for folder in flags.folders:
        print(f"{folder}, against transformers {transformers.__version__}", flush=True)
        expected = ask_transformers(folder, prompts)
        program = [str(flags.program.resolve()), str(folder)]
        commands = {f"--ranks {n}": [*program, f"--ranks={n}"] for n in (1, 2, 5)}
        if flags.mesh:
            commands.clear()
            program.append(f"--mesh={flags.mesh}")
        commands["mpirun -n 2"] = [str(ROOT / "tests/support/mpirun"), "mpirun", "2", *program]
        for name, command in commands.items():
            passed &= compare(name, command, prompts, expected)
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
