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
import signal
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tidy_headers import share_headers

ROOT = Path(__file__).resolve().parent.parent
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tessera" / "tidy"
TIDY, SCAN, COMPILER = "clang-tidy-16", "clang-scan-deps-16", "clang++-16"
PACKAGES = "clang-16 clang-tidy-16 clang-tools-16 libclang-16-dev llvm-16-dev libomp-16-dev"
PLUGIN = ROOT / ".ci" / "tidy_plugin.cpp"
PLUGIN_FLAGS = ["-std=c++17", "-fno-rtti", "-isystem", "/usr/lib/llvm-16/include"]
NEEDS_CUDA = re.compile(r"/(cuda|nccl)/(?!without_)")
# Where modules are possible, as in C++20, clang-tidy 16 preprocesses every source a second time.
WITHOUT_MODULES = ["-Xclang", "-fno-cxx-modules"]
PRECOMPILED = "cmake_pch"
KEEP_SECONDS = 30 * 24 * 3600


def run(*command: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode != 0:
        sys.exit(f"{done.stderr}tidy: {command[0]} failed")
    return done.stdout


def flags_for_clang(command: str) -> list[str]:
    """The flags of a compile command, without GCC's warnings, tuning and precompiled header."""
    words = shlex.split(command)
    flags = words[1 : words.index("-o")]
    if "-include" in flags and PRECOMPILED in flags[at := flags.index("-include") + 1]:
        del flags[at - 1 : at + 1]
    of_gcc = ("-W", "-fpch-", "-mstringop-")
    return [flag for flag in flags if not flag.startswith(of_gcc)] + WITHOUT_MODULES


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
    if any("/Unity/" in str(source) for source in flags):
        sys.exit(f"tidy: {build} is a unity build; give another")
    tracked = run("git", "-c", f"safe.directory={ROOT}", "-C", str(ROOT), "ls-files", "-z", "*.cpp")
    for source in (ROOT / name for name in tracked.split("\0") if name):
        # These need the toolkit's headers, so they are checked only by a build that has them.
        if source not in flags and not NEEDS_CUDA.search(source.relative_to(ROOT).as_posix()):
            nearest = max(flags, key=lambda other: len(os.path.commonpath([other, source])))
            flags[source] = flags[nearest]
    flags[PLUGIN] = PLUGIN_FLAGS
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


def tool_version() -> str:
    return re.sub(r".*Host CPU.*", "", run(TIDY, "--version")) + fingerprint(PLUGIN)


def tidy_command(version: str) -> list[str]:
    """The tool with its plugin, which is built on first use."""
    CACHE.mkdir(parents=True, exist_ok=True)
    plugin = cache_entry(PLUGIN, {PLUGIN}, PLUGIN_FLAGS, version).with_suffix(".so")
    if not plugin.exists():
        unfinished = plugin.with_suffix(f".{os.getpid()}")
        run(COMPILER, *PLUGIN_FLAGS, "-shared", "-fPIC", str(PLUGIN), "-o", str(unfinished))
        unfinished.replace(plugin)
    plugin.touch()
    return [TIDY, "--quiet", f"--load={plugin}", "--checks=tessera-*"]


def precompile_headers(
    folder: Path,
    flags: dict[Path, list[str]],
    inputs: dict[Path, set[Path]],
    pool: ThreadPoolExecutor,
) -> dict[Path, list[str]]:
    """Gives `flags`, with a precompiled header for the sources that can share one."""
    alike: dict[tuple[str, ...], dict[Path, set[Path]]] = defaultdict(dict)
    for source, own in flags.items():
        alike[tuple(own)][source] = inputs[source]
    extended = dict(flags)
    commands: list[list[str]] = []
    for common, group in alike.items():
        for headers, sources in share_headers(group):
            header = folder / f"{len(commands)}.h"
            header.write_text("".join(f"#include {name}\n" for name in headers))
            output = f"{header}.pch"
            commands.append([*common, "-fpch-instantiate-templates", str(header), "-o", output])
            extended |= {source: [*common, "-include-pch", output] for source in sources}
    list(pool.map(lambda command: run(COMPILER, "-xc++-header", *command), commands))
    return extended


def check(command: list[str], source: Path, entry: Path, inputs: set[Path]) -> bool:
    """Runs the tool on one source, and notes a clean result."""
    start = time.monotonic()
    done = subprocess.run([*command, source], capture_output=True, text=True)
    clean = done.returncode == 0
    report = "" if clean else f": FAILED\n{done.stdout}{done.stderr}"
    print(f"{source.relative_to(ROOT)} ({time.monotonic() - start:.1f} s){report}", flush=True)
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
            sys.exit(f"tidy: {tool} is missing; run `./run install {PACKAGES}`")

    # Huge pages for its heap make clang about a tenth faster.
    os.environ["GLIBC_TUNABLES"] = "glibc.malloc.hugetlb=1"
    # As an exception, the signal lets the waiting sources be cancelled.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("tidy: stopped"))
    CACHE.mkdir(parents=True, exist_ok=True)
    flags = read_flags(options.build)
    version = tool_version()
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(options.jobs) as pool:
        database = Path(folder)
        write_database(database, flags)
        inputs = scan_inputs(database, options.jobs)
        if unscanned := flags.keys() - inputs.keys():
            sys.exit(f"tidy: {SCAN} left out {min(unscanned)}")
        sources = choose(inputs, options.files)
        unchecked = {}
        for source in sources:
            entry = cache_entry(source, inputs[source], flags[source], version)
            if entry.exists():
                entry.touch()
            else:
                unchecked[source] = entry

        prepared = pool.submit(tidy_command, version)
        remaining = {source: flags[source] for source in unchecked}
        write_database(database, precompile_headers(database, remaining, inputs, pool))
        command = [*prepared.result(), "-p", folder]
        results = [
            pool.submit(check, command, source, entry, inputs[source])
            for source, entry in unchecked.items()
        ]
        try:
            failed = sum(not result.result() for result in results)
        finally:
            pool.shutdown(cancel_futures=True)
    prune_cache()
    print(f"tidy: {len(sources)} sources, {len(sources) - len(results)} cached, {failed} failed")
    sys.exit(1 if failed else 0)


if __name__ == "__main__":
    main()
