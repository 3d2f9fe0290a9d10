#!/usr/bin/env python3
"""outputs.py PROGRAM PAGE...: runs each page's program in an empty folder, and compares what it
prints with the page's next block, whose fence says `output`. There, "..." stands for any text. A
program that needs files has `<!-- needs files -->` before it, and is only compiled."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

BLOCK = re.compile(r"^(<!-- needs files -->\n+)?```(\w*)[^\n]*\n(.*?)^```$", re.M | re.S)


def without_trailing_spaces(text):
    return re.sub(r" +$", "", text, flags=re.M)


def problem_of(program, page):
    blocks = BLOCK.findall(page.read_text())
    at = [i for i, (_, kind, code) in enumerate(blocks) if kind == "cpp" and "int main(" in code]
    if not at or blocks[at[0]][0]:
        return None
    shown = next((text for _, kind, text in blocks[at[0] :] if kind == "output"), None)
    if shown is None:
        return "it does not show what its program prints"
    with tempfile.TemporaryDirectory() as folder:
        run = subprocess.run(
            [program],
            env={**os.environ, "DOCS_PAGE": page.stem.lower(), "TMPDIR": folder},
            cwd=folder,
            capture_output=True,
            text=True,
            timeout=120,
            check=False,
        )
    pattern = ".*".join(map(re.escape, without_trailing_spaces(shown).split("...")))
    if run.returncode == 0 and re.fullmatch(pattern, without_trailing_spaces(run.stdout), re.S):
        return None
    return f"its program ends with status {run.returncode}, and prints\n{run.stdout}{run.stderr}"


def main():
    program = Path(sys.argv[1]).resolve()
    problems = {page: problem_of(program, Path(page)) for page in sys.argv[2:]}
    sys.exit("\n".join(f"{page}: {text}" for page, text in problems.items() if text) or None)


if __name__ == "__main__":
    main()
