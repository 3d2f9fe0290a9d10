#!/usr/bin/env python3
"""Checks that the library's folders depend one way, and that its public headers stand alone."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

INCLUDE = re.compile(r'\s*#\s*include\s*([<"])([^>"]+)')
STANDARD_HEADER = re.compile(r"[a-z_]+")
SUFFIXES = {".h", ".cpp", ".cu", ".cuh"}
UMBRELLA = "tessera.h"
# Its headers are for users of the libraries that they include.
OPT_IN = "interop"
# A library of its own, in which one subfolder is public too.
MODELS = "models"
PUBLIC_SUBFOLDER = Path(MODELS, "text")


def is_public(path: Path) -> bool:
    return path.suffix == ".h" and (len(path.parts) <= 2 or path.parent == PUBLIC_SUBFOLDER)


def read_order(root: Path) -> list[str]:
    """The folders, lowest first, the header that includes them all, and then the models."""
    found = re.search(
        r"set\(TESSERA_FOLDERS\s([^)]*)\)", (root / "cmake/library.cmake").read_text()
    )
    if not found:
        sys.exit("cmake/library.cmake: TESSERA_FOLDERS is not set")
    return [*found[1].split(), UMBRELLA, MODELS]


def fault_of(path: Path, quoted: bool, included: str, order: list[str]) -> str | None:
    """What is wrong with one include in the file `path`, which is relative to the root."""
    public = is_public(path)
    top, *parts = included.split("/")
    if top != "tessera":
        if quoted:
            return 'the library includes its own files as "tessera/folder/file.h", others with <>'
        if public and path.parts[0] != OPT_IN and not STANDARD_HEADER.fullmatch(included):
            return "a public header includes only standard and public headers"
        return None
    if not parts or parts[0] not in order or ".." in parts:
        return "that is in no folder of the library"
    if order.index(parts[0]) > order.index(path.parts[0]):
        return f"{path.parts[0]} comes before {parts[0]} in cmake/library.cmake"
    if public and not is_public(Path(*parts)):
        return "a public header includes no header of a subfolder"
    return None


def faults(root: Path) -> Iterator[str]:
    order = read_order(root)
    for entry in order:
        for file in [root / entry, *sorted((root / entry).glob("**/*"))]:
            if file.suffix not in SUFFIXES or not file.is_file():
                continue
            path = file.relative_to(root)
            for number, line in enumerate(file.read_text(encoding="utf-8").splitlines(), 1):
                found = INCLUDE.match(line)
                if found and (fault := fault_of(path, found[1] == '"', found[2], order)):
                    yield f"{path}:{number}: includes {found[2]}, but {fault}"


if __name__ == "__main__":
    sys.exit("\n".join(faults(Path(__file__).resolve().parent.parent)) or None)
