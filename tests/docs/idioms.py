#!/usr/bin/env python3
"""idioms.py PAGE OUT: writes the page's table of idioms as a program, which compares the right
column with PyTorch's answers to the left one. Those are kept in idioms.json.

idioms.py PAGE --ask-pytorch works them out anew, in a Python that has PyTorch."""

import json
import re
import sys
from pathlib import Path

ANSWERS = Path(__file__).with_suffix(".json")
SECTION = re.compile(r"^## Everyday idioms$(.*?)(?=^## |\Z)", re.M | re.S)
ROW = re.compile(r"^\| `(.+?)` \| `(.+?)` \|", re.M)
# A row that ends in a semicolon changes y, and any other is an expression.
SETUP = """
x = (torch.arange(24.0).reshape(4, 6) * 7 % 11 - 5) / 4
t = x.reshape(2, 3, 4)
v = x[1]
i = torch.tensor([3, 0, -2])
j = torch.tensor([1, 1, 2])
mask = x > 0
w = x.clone().requires_grad_()
y = x.clone()
"""


def ask_pytorch(python, changes_y):
    import torch

    names = {"torch": torch, "F": torch.nn.functional}
    exec(SETUP + (f"{python}\nresult = y" if changes_y else f"result = {python}"), names)
    result = names["result"]
    values = [float(f"{value:.7g}") for value in result.flatten().tolist()]
    return [str(result.dtype).removeprefix("torch."), list(result.shape), values]


def cpp_of(python, cpp, answer):
    dtype, shape, values = answer
    body = f"{cpp} return y;" if cpp.endswith(";") else f"return {cpp};"
    numbers = str(values).replace("inf", "INFINITY").replace("nan", "NAN")
    lists = f"{shape}, {numbers}".replace("[", "{").replace("]", "}")
    return f'check({json.dumps(python)}, [&]() -> DTensor {{ {body} }}, "{dtype}", {lists});\n'


def main():
    table = SECTION.search(Path(sys.argv[1]).read_text())[1].replace("\\|", "|")
    rows = ROW.findall(table)
    if len(rows) != len(re.findall(r"^\|", table, re.M)) - 2 * table.count("|---|---|"):
        sys.exit(f"{sys.argv[1]}: each idiom needs one piece of code in each of its two columns")
    if sys.argv[2] == "--ask-pytorch":
        lines = [f"{json.dumps(a)}: {json.dumps(ask_pytorch(a, b.endswith(';')))}" for a, b in rows]
        ANSWERS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
        return
    answers = json.loads(ANSWERS.read_text())
    if missing := [python for python, _ in rows if python not in answers]:
        sys.exit(f"{ANSWERS} lacks {missing[0]}; run {__file__} {sys.argv[1]} --ask-pytorch")
    checks = "".join(cpp_of(python, cpp, answers[python]) for python, cpp in rows)
    Path(sys.argv[2]).write_text(
        f'#include "tests/docs/idioms.h"\n\nvoid Idioms::check_all() {{\n{checks}}}\n\n'
        "int main(int argc, char** argv) { return run_idioms(argc, argv); }\n"
    )


if __name__ == "__main__":
    main()
