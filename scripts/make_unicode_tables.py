#!/usr/bin/env python3
"""Writes models/text/detail/unicode_tables.h, by asking `tokenizers` about every code point.

The tables list where it differs from the system's PCRE2 or from the `regex` package, and so serve
every version of Unicode between those two. Run it with the oldest PCRE2 that is supported and the
newest `regex`.
"""

import ctypes
import subprocess
from collections.abc import Callable, Iterable
from pathlib import Path

import regex
import tokenizers
from tokenizers import normalizers, pre_tokenizers

HEADER = Path(__file__).resolve().parent.parent / "models/text/detail/unicode_tables.h"
SECOND_LETTERS = {"L": "ultmo", "M": "nce", "N": "dlo", "P": "cdseifo", "S": "mcko", "Z": "slp"}
CATEGORIES = [a + b for a, rest in (SECOND_LETTERS | {"C": "cfon"}).items() for b in rest]
ALL = "".join(chr(code) for code in range(0x110000) if not 0xD800 <= code < 0xE000)

# Removes the matches of a pattern from ALL.
Engine = Callable[[str], str]


def oniguruma(pattern: str) -> str:
    return normalizers.Replace(tokenizers.Regex(pattern), "").normalize_str(ALL)


def newest(pattern: str) -> str:
    return regex.sub(pattern, "", ALL)


def pcre2(pattern: str) -> str:
    library = ctypes.CDLL("libpcre2-8.so.0")
    library.pcre2_compile_8.restype = ctypes.c_void_p
    size = ctypes.c_size_t
    utf_and_ucp, every_match = 0xA0000, 0x100
    error, offset = ctypes.byref(ctypes.c_int()), ctypes.byref(size())
    code = library.pcre2_compile_8(pattern.encode(), size(-1), utf_and_ucp, error, offset, None)
    text = ALL.encode()
    out = ctypes.create_string_buffer(len(text) + 1)
    length = size(len(out))
    subject = (ctypes.c_void_p(code), text, size(len(text)), size(0), every_match, None, None)
    if library.pcre2_substitute_8(*subject, b"", size(0), out, ctypes.byref(length)) < 0:
        raise RuntimeError(f"PCRE2 fails on {pattern}")
    return out.raw[: length.value].decode()


def members(engine: Engine, name: str) -> set[str]:
    return set(engine(f"[^{name}]+"))


def stand_ins() -> dict[str, str]:
    def agreed(name: str) -> tuple[set[str], set[str]]:
        wanted = members(oniguruma, name)
        old, new = members(pcre2, name), members(newest, name)
        return wanted & old & new, (wanted ^ old) | (wanted ^ new)

    disputed = agreed(r"\s")[1]
    table = {}
    for category in CATEGORIES:
        name = rf"\p{{{category}}}"
        alike, unlike = agreed(name)
        # The last ones are the least likely to be named in a pattern.
        by_length = {len(each.encode()): each for each in sorted(alike - disputed)}
        for each in members(oniguruma, name) & (unlike | disputed):
            table[each] = by_length[len(each.encode())]
    return table


def newer_numbers() -> set[str]:
    candidates = members(newest, r"\p{N}") - members(oniguruma, r"\p{N}")
    digits = pre_tokenizers.Digits(individual_digits=True)
    return {each for each in candidates if len(digits.pre_tokenize_str(f"a{each}")) == 2}


def unknown_to_nfc() -> set[str]:
    candidates = members(newest, r"\P{ccc=0}\p{Decomposition_Type=Canonical}")
    # These marks have the highest and the lowest combining class, so any other moves past one.
    probes = {each: f"\u0345{each}\u0334" for each in candidates}
    decompose = normalizers.NFD().normalize_str
    return {each for each, probe in probes.items() if decompose(probe) == probe}


def rows(entries: Iterable[tuple[str, ...]]) -> str:
    """Joins neighbouring characters whose other columns are equal."""
    ranges: list[list[int]] = []
    for code, *rest in sorted([ord(each) for each in entry] for entry in entries):
        if ranges and ranges[-1][1:] == [code - 1, *rest]:
            ranges[-1][1] = code
        else:
            ranges.append([code, code, *rest])
    return ", ".join("{" + ", ".join(f"0x{code:05X}" for code in row) + "}" for row in ranges)


def main() -> None:
    HEADER.write_text(f"""#pragma once

#include "tessera/models/text/detail/unicode.h"

// Written by scripts/make_unicode_tables.py from tokenizers {tokenizers.__version__}. Do not edit.
namespace tessera::detail {{

inline constexpr StandIn kStandIns[] = {{{rows(stand_ins().items())}}};

/// Numbers to the pre-tokenizer Digits, but not yet to patterns.
inline constexpr Codes kNewerNumbers[] = {{{rows((each,) for each in newer_numbers())}}};

/// Marks and composed characters that NFC leaves alone.
inline constexpr Codes kUnknownToNfc[] = {{{rows((each,) for each in unknown_to_nfc())}}};

}}  // namespace tessera::detail
""")
    subprocess.run(["clang-format-16", "-i", HEADER], check=True)


if __name__ == "__main__":
    main()
