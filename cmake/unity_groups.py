#!/usr/bin/env python3
"""Divides sources into groups that can each be compiled as one file, and prints a group a line.

Files reuse the names in their anonymous namespaces. So a file joins a group only if no private name
of one member occurs in another, and if all open the same namespaces. An alias that two files
declare alike is no clash. The search for names relies on the project's format, in which a
declaration outside a class starts in the first column.
"""

import functools
import re
import sys
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
MOST_FILES = 32

COMMENT_OR_LITERAL = re.compile(
    r"""//[^\n]*|/\*.*?\*/|R"(\w*)\(.*?\)\1"|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'""", re.S
)
INCLUDE = re.compile(r'^#include "(?:tessera/)?(.+)"', re.M)
# The comment after the closing brace has been removed, which leaves its two spaces.
ANONYMOUS = re.compile(r"^namespace \{$.*?^\}  $", re.M | re.S)
INTERNAL = re.compile(r"^(?:static|const [^(\n]*(?:[={]| k[A-Z])|constexpr|using \w+ =).*", re.M)
MACRO = re.compile(r"^#define (\w+)", re.M)
CONFIGURES_HEADER = re.compile(r"^#define .*^#include ", re.M | re.S)
ALIAS = re.compile(r"^(?:using|namespace) (\w+) = (.+);", re.M)
DECLARATION = re.compile(
    r"^(?!template|static_assert|TEST_|RANKS_TEST|using (?:namespace |enum |\w+::))[a-zA-Z\[].*",
    re.M,
)
OPENED = re.compile(r"^using namespace (?:tessera::)?(?!std::)(.+);", re.M)
TYPE = re.compile(r"(?:struct|class|union|concept|enum(?: class)?) (\w+)")
FUNCTION_OR_VARIABLE = re.compile(r"(?<![\w:])(?!decltype)(\w+)(?:\(| =|\{|;|\[)")
# A member's name cannot be confused with one in a namespace.
MEMBER_OF_CLASS = re.compile(r"(\b[A-Z]\w*)(?:::\w+)+")
UNQUALIFIED = re.compile(r"(?<![\w.])(?<!->)(?<!std::)[A-Za-z_]\w*")
# A local variable or a parameter hides another file's private name, so it is no clash either.
VARIABLE = re.compile(r"(?<!return)(?<!else)(?<=\w)(?:[>&*]|::\w+)* ([a-z]\w*)(?= =| :|[,;){])")
CALLED = re.compile(r"\w+(?=[(<]|::)")
OPENED_ENUM = re.compile(r"^using enum (?:\w+::)*(\w+);", re.M)


@dataclass
class Source:
    path: str
    private_names: set[str]
    visible_names: set[str]
    namespaces: set[str]
    aliases: set[tuple[str, str]]
    configures_header: bool

    def fits_with(self, other: "Source") -> bool:
        clashes = (
            self.private_names & other.visible_names | other.private_names & self.visible_names
        )
        return (
            self.namespaces == other.namespaces
            and not (self.configures_header or other.configures_header)
            and clashes <= {name for name, _ in self.aliases & other.aliases}
        )


@functools.cache
def read_code(file: Path) -> str:
    return COMMENT_OR_LITERAL.sub("", file.read_text(encoding="utf-8"))


@functools.cache
def declared_names(code: str) -> set[str]:
    names = set()
    for line in DECLARATION.findall(code):
        without_types = re.sub(r"<.*?>|\[\[.*?\]\]|alignas\(\w+\) ", "", line)
        if found := TYPE.match(without_types) or FUNCTION_OR_VARIABLE.search(without_types):
            names.add(found[1])
    return names


@functools.cache
def included_headers(file: Path) -> set[Path]:
    """The project's headers that `file` includes, directly or not."""
    direct = {ROOT / name for name in INCLUDE.findall(file.read_text(encoding="utf-8"))}
    return direct.union(*map(included_headers, direct))


def opened_enumerators(code: str, headers: list[str]) -> set[tuple[str, str]]:
    """The names that `using enum` declares, each with its enum."""
    return {
        (name, enum)
        for enum in OPENED_ENUM.findall(code)
        for body in re.findall(
            rf"enum class {enum}\b[^{{;]*(.*?\}})", code + "".join(headers), re.S
        )
        for name in re.findall(r"[{,]\s*(\w+)", body)
    }


def read_source(path: str) -> Source:
    code = read_code(Path(path))
    headers = [read_code(header) for header in included_headers(Path(path))]
    enumerators = opened_enumerators(code, headers)
    private_code = "\n".join(ANONYMOUS.findall(code) + INTERNAL.findall(code))
    private_names = declared_names(private_code).union(MACRO.findall(code), dict(enumerators))
    variables = set(VARIABLE.findall(code)) - set(CALLED.findall(code))
    used_names = set(UNQUALIFIED.findall(MEMBER_OF_CLASS.sub(r"\1", code))) - variables
    return Source(
        path=path,
        private_names=private_names,
        visible_names=private_names.union(used_names, *map(declared_names, [code, *headers])),
        namespaces=set(OPENED.findall(code)),
        aliases=enumerators.union(ALIAS.findall(code)),
        configures_header=CONFIGURES_HEADER.search(code) is not None,
    )


def first_fit(sources: list[Source]) -> list[list[Source]]:
    groups: list[list[Source]] = []
    for source in sources:
        for group in groups:
            if len(group) < MOST_FILES and all(map(source.fits_with, group)):
                group.append(source)
                break
        else:
            groups.append([source])
    return groups


def divide(sources: list[Source]) -> list[list[Source]]:
    """The files that fit worst end in small groups. Placed first, they leave fewer groups."""
    groups = sorted(first_fit(sources), key=len)
    return first_fit([source for group in groups for source in group])


if __name__ == "__main__":
    for members in divide([read_source(path) for path in sys.argv[1:]]):
        print("|".join(member.path for member in members))
