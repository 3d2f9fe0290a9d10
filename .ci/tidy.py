#!/usr/bin/env python3
"""Runs clang-tidy on the sources, and remembers in ~/.cache which were clean.

A result is kept under a hash of the source, the headers that it includes, the flags, the
configuration and the tool's version. The checkout's path is left out, so a new clone finds it.
"""

import argparse
import functools
import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tessera" / "tidy"
TIDY, SCAN, COMPILER = "clang-tidy-16", "clang-scan-deps-16", "clang++-16"
NEEDS_CUDA = re.compile(r"/(cuda|nccl)/(?!without_)")
PRECOMPILED = "cmake_pch"
KEEP_SECONDS = 30 * 24 * 3600


def run(*command: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(f"{done.stderr}tidy: {command[0]} failed")
    return done.stdout


def flags_for_clang(command: str) -> list[str]:
    """The flags of a compile command, without GCC's warnings and its precompiled header."""
    words = shlex.split(command)
    flags = words[1 : words.index("-o")]
    if "-include" in flags and PRECOMPILED in flags[at := flags.index("-include") + 1]:
        del flags[at - 1 : at + 1]
    return [flag for flag in flags if not flag.startswith(("-W", "-fpch-"))]


def read_flags(build: Path) -> dict[Path, list[str]]:
    """The flags of every source. One that this build leaves out borrows those of a neighbour."""
    database = build / "compile_commands.json"
    if not database.exists():
        sys.exit(f"tidy: {database} is missing; run `cmake --preset release` first")
    flags = {
        Path(entry["file"]).resolve(): flags_for_clang(entry["command"])
        for entry in json.loads(database.read_text())
        if PRECOMPILED not in entry["file"]
    }
    tracked = run("git", "-c", f"safe.directory={ROOT}", "-C", str(ROOT), "ls-files", "-z", "*.cpp")
    for source in (ROOT / name for name in tracked.split("\0") if name):
        # These need the toolkit's headers, so they are checked only by a build that has them.
        if source not in flags and not NEEDS_CUDA.search(source.relative_to(ROOT).as_posix()):
            nearest = max(flags, key=lambda other: len(os.path.commonpath([other, source])))
            flags[source] = flags[nearest]
    return {source: flags[source] for source in sorted(flags) if source.exists()}


def write_database(folder: Path, flags: dict[Path, list[str]]) -> None:
    compiler = os.path.realpath(shutil.which(COMPILER) or COMPILER)
    entries = [
        {"directory": str(ROOT), "file": str(file), "arguments": [compiler, *own, "-c", str(file)]}
        for file, own in flags.items()
    ]
    (folder / "compile_commands.json").write_text(json.dumps(entries))


@functools.cache
def resolve(escaped: str) -> Path:
    return Path(re.sub(r"\\(.)", r"\1", escaped)).resolve()


def scan_inputs(database: Path, jobs: int) -> dict[Path, set[Path]]:
    """For each source, itself and all that it includes. They come as rules for make."""
    rules = run(SCAN, f"-compilation-database={database}/compile_commands.json", f"-j={jobs}")
    inputs = {}
    for rule in rules.replace("\\\n", " ").splitlines():
        files = [resolve(word) for word in re.findall(r"(?:\\.|\S)+", rule.split(": ", 1)[1])]
        inputs[files[0]] = set(files)
    return inputs


def portable(text: object) -> str:
    return str(text).replace(str(ROOT), "@")


@functools.cache
def fingerprint(file: Path) -> str:
    return f"{portable(file)} {hashlib.sha256(file.read_bytes()).hexdigest()}"


def cache_entry(source: Path, inputs: set[Path], flags: list[str], version: str) -> Path:
    configurations = [up / ".clang-tidy" for up in source.parents if up.is_relative_to(ROOT)]
    files = inputs | {file for file in configurations if file.exists()}
    parts = [version, portable(source), *map(portable, flags), *sorted(map(fingerprint, files))]
    return CACHE / hashlib.sha256("\0".join(parts).encode()).hexdigest()


def check(database: Path, source: Path, entry: Path, inputs: set[Path]) -> bool:
    """Runs the tool on one source, and notes a clean result."""
    start = time.monotonic()
    done = subprocess.run([TIDY, "--quiet", "-p", database, source], capture_output=True, text=True)
    clean = done.returncode == 0
    report = "" if clean else f": FAILED\n{done.stdout}{done.stderr}"
    print(f"{source.relative_to(ROOT)} ({time.monotonic() - start:.0f} s){report}", flush=True)
    # After an edit in the meantime, the result is not about the contents that were hashed.
    if clean and all(fingerprint.__wrapped__(file) == fingerprint(file) for file in inputs):
        entry.touch()
    return clean


def prune_cache() -> None:
    for entry in CACHE.iterdir():
        if entry.stat().st_mtime < time.time() - KEEP_SECONDS:
            entry.unlink(missing_ok=True)


def choose(inputs: dict[Path, set[Path]], wanted: list[Path]) -> list[Path]:
    """The sources that are, include or lie in one of `wanted`; all if nothing is wanted."""
    chosen = set() if wanted else set(inputs)
    for given in wanted:
        path = given.resolve()
        found = {source for source in inputs if path in inputs[source] or path in source.parents}
        if not found:
            sys.exit(f"tidy: {given} is not part of the build; run `cmake --preset release`")
        chosen |= found
    return sorted(chosen)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="sources, headers or folders (all)")
    parser.add_argument("-j", "--jobs", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("-p", "--build", type=Path, default=ROOT / "build")
    options = parser.parse_args()
    for tool in (TIDY, SCAN, COMPILER):
        if not shutil.which(tool):
            sys.exit(f"tidy: {tool} is missing; run `./run install {TIDY} libomp-16-dev`")

    CACHE.mkdir(parents=True, exist_ok=True)
    flags = read_flags(options.build)
    version = re.sub(r".*Host CPU.*", "", run(TIDY, "--version"))
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(options.jobs) as pool:
        database = Path(folder)
        write_database(database, flags)
        inputs = scan_inputs(database, options.jobs)
        if unscanned := flags.keys() - inputs.keys():
            sys.exit(f"tidy: {SCAN} left out {min(unscanned)}")
        sources = choose(inputs, options.files)
        results = []
        for source in sources:
            entry = cache_entry(source, inputs[source], flags[source], version)
            if entry.exists():
                entry.touch()
            else:
                results.append(pool.submit(check, database, source, entry, inputs[source]))
        try:
            failed = sum(not result.result() for result in results)
        finally:
            pool.shutdown(cancel_futures=True)
    prune_cache()
    print(f"tidy: {len(sources)} sources, {len(sources) - len(results)} cached, {failed} failed")
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()
