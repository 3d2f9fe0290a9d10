#!/usr/bin/env python3
"""extract.py ROOT OUT: writes the manual's C++ as files to compile.

A block with a main becomes a file named after its page. It also goes into programs.cpp, which
holds those of all pages, so that one compilation serves them: the program runs the page that
DOCS_PAGE names. The other blocks go into fragments.cpp, where context.h declares what they take for
granted: each in a function, or outside of one if its fence says `cpp file`."""

import json
import re
import sys
from pathlib import Path

BLOCK = re.compile(r"^```cpp( file)?\n(.*?)^```$", re.MULTILINE | re.DOTALL)
INCLUDE = re.compile(r"^#include .*$", re.MULTILINE)


def write_if_changed(path: Path, text: str) -> None:
    if not path.exists() or path.read_text() != text:
        path.write_text(text)


def main() -> None:
    root, out = Path(sys.argv[1]), Path(sys.argv[2])
    out.mkdir(parents=True, exist_ok=True)
    fragments = ['#include "tests/docs/context.h"']
    programs = ["#include <cstdlib>", "#include <string>"]
    choices = []
    for number, page in enumerate([root / "README.md", *sorted(root.glob("docs/*.md"))]):
        text = page.read_text()
        name = page.stem.lower()
        fragments.append(f"namespace page{number} {{")
        for block in BLOCK.finditer(text):
            line = text.count("\n", 0, block.start(2)) + 1
            place = f"#line {line} {json.dumps(str(page.relative_to(root)))}\n"
            code = place + INCLUDE.sub("", block[2])
            includes = INCLUDE.findall(block[2])
            if "int main(" in block[2]:
                write_if_changed(out / f"{name}.cpp", place + block[2])
                programs[:0] = includes
                programs.append(f"namespace page{number} {{\n{code}}}")
                choices.append(f'if (page == "{name}") return page{number}::main(argc, argv);')
                continue
            fragments[1:1] = [each for each in includes if "interop/mpi.h" not in each]
            fragments.append(code if block[1] else f"void line{line}() {{\n{code}}}")
        fragments.append("}")
    programs.append("int main(int argc, char** argv) {")
    programs += ['const std::string page = std::getenv("DOCS_PAGE");', *choices, "return 2;", "}"]
    write_if_changed(out / "fragments.cpp", "\n".join(fragments) + "\n")
    write_if_changed(out / "programs.cpp", "\n".join(programs) + "\n")


if __name__ == "__main__":
    main()
