"""Chooses the system headers that clang-tidy reads precompiled.

A source gets only headers that it includes anyway, so a missing include is still an error.
"""

import re
from collections import Counter
from pathlib import Path

PRECOMPILABLE = re.compile(r".*/(?:c\+\+/\d+/(\w+)|(fmt/core\.h|doctest/doctest\.h))")
# A macro that is defined before an include may change what the header means.
CONFIGURES_HEADER = re.compile(r"^#define .*^#include ", re.M | re.S)
# For fewer sources, precompiling takes longer than it saves.
FEWEST_SOURCES = 5


def precompilable_headers(source: Path, inputs: set[Path]) -> set[str]:
    if CONFIGURES_HEADER.search(source.read_text(encoding="utf-8")):
        return set()
    matches = (PRECOMPILABLE.fullmatch(str(file)) for file in inputs)
    return {found[1] or found[2] for found in matches if found}


def share_headers(inputs: dict[Path, set[Path]]) -> dict[tuple[str, ...], list[Path]]:
    """For sources with equal flags: lists of headers, each with the sources that are to use it.

    With the headers sorted by their number of users, every list is a start of that order. A source
    takes the longest one of which it includes all.
    """
    included = {source: precompilable_headers(source, files) for source, files in inputs.items()}
    users = Counter(header for headers in included.values() for header in headers)
    order = sorted(users, key=lambda header: (-users[header], header))
    shared = {}
    waiting = set(inputs)
    for length in range(len(order), 0, -1):
        fitting = {source for source in waiting if included[source].issuperset(order[:length])}
        if len(fitting) >= max(FEWEST_SOURCES, len(inputs) // 10):
            shared[tuple(order[:length])] = sorted(fitting)
            waiting -= fitting
    return shared
