"""Chooses the headers that clang-tidy reads precompiled.

A source gets only headers that it includes anyway, so a missing include is still an error.
"""

import functools
import re
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
SYSTEM_HEADER = re.compile(
    r".*/(?:c\+\+/\d+/(\w+)|(fmt/core\.h|doctest/doctest\.h|nlohmann/json\.hpp))"
)
PART_OF_SYSTEM_HEADER = re.compile(r"/(c\+\+|fmt|doctest|nlohmann)/")
# A macro that is defined before an include may change what the header means.
CONFIGURES_HEADER = re.compile(r"^#define .*^#include ", re.M | re.S)
# A byte of ours takes this much longer to read, for the templates that it instantiates.
COST_OF_OWN_BYTE = 8
# Precompiling headers takes as long as reading them so many times.
COST_OF_PRECOMPILING = 2

Inputs = dict[Path, set[Path]]


@functools.cache
def is_own(file: Path) -> bool:
    return file.is_relative_to(ROOT) and file.suffix == ".h"


@functools.cache
def include_name(file: Path) -> str | None:
    """How to include a header that may be precompiled."""
    if is_own(file):
        return f'"{file}"'
    found = SYSTEM_HEADER.fullmatch(str(file))
    return f"<{found[1] or found[2]}>" if found else None


@functools.cache
def cost(file: Path) -> int:
    if is_own(file):
        return COST_OF_OWN_BYTE * file.stat().st_size
    return file.stat().st_size if PART_OF_SYSTEM_HEADER.search(str(file)) else 0


def divide(inputs: Inputs, shared_cost: int) -> Iterator[tuple[set[Path], list[Path]]]:
    """Yields sets of headers, each with the sources that are to use it.

    The sources already share headers that take `shared_cost` to read. The users of one header are
    split off, with all that they have in common, for as long as that saves time.
    """
    while inputs:
        best: tuple[int, int, Inputs] = (0, 0, {})
        for header in sorted(filter(include_name, set().union(*inputs.values()))):
            users = {source: files for source, files in inputs.items() if header in files}
            if len(users) <= COST_OF_PRECOMPILING:
                continue
            common = sum(map(cost, set.intersection(*users.values())))
            saved = len(users) * (common - shared_cost) - COST_OF_PRECOMPILING * common
            if saved > best[0]:
                best = (saved, common, users)
        _, common, users = best
        if not users:
            if shared_cost > 0:
                yield set.intersection(*inputs.values()), sorted(inputs)
            return
        yield from divide(users, common)
        inputs = {source: files for source, files in inputs.items() if source not in users}


def share_headers(inputs: Inputs) -> Iterator[tuple[list[str], list[Path]]]:
    """For sources with equal flags: lists of includes, each with the sources that are to use it.

    The checks do not look into what is precompiled. So where that has headers of the project, one
    source does without it, and shows their faults.
    """
    plain = {
        source: files
        for source, files in inputs.items()
        if not CONFIGURES_HEADER.search(source.read_text(encoding="utf-8"))
    }
    for headers, sources in divide(plain, 0):
        in_order = sorted(headers, key=lambda header: (is_own(header), header))
        if users := sources[1:] if any(map(is_own, headers)) else sources:
            yield [name for name in map(include_name, in_order) if name], users
