#!/usr/bin/env python3
"""Runs the workloads on Tessera and its peers, prints the tables of docs/benchmarks.md and redraws
its plot. The exit status is 1 if a target is missed."""

import argparse
import json
import math
import os
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from plot import Bar, draw

HERE = Path(__file__).resolve().parent

# The least speed-up over the best peer, and the workload that measures the floor.
TARGETS = {
    "dispatch": (45, "floor_dispatch"),
    "first_plan": (3000, "floor_first_plan"),
    "simulate": (30, "floor_simulate"),
    "all_reduce_4k": (25, "floor_swap"),
    "all_reduce_16m": (1.2, "floor_memcpy"),
    "reduce_scatter_16m": (3.5, "floor_memcpy"),
    "all_gather_16m": (1.4, "floor_memcpy"),
    "all_to_all_16m": (3.0, "floor_memcpy"),
    "attention": (1.35, "floor_fma"),
    "train_tp": (1.8, "floor_fma"),
    "train_fsdp": (1.8, "floor_fma"),
    "train_pp": (1.6, "floor_fma"),
    "train_one_rank": (1.0, "floor_fma"),
    "experts": (1.2, "floor_fma"),
    "convolution": (1.5, "floor_fma"),
    "fft": (0.5, "floor_fma"),
    "embedding_bag": (1.0, "floor_read"),
    "decode": (1.4, "floor_read"),
    "decode_bfloat16": (1.5, "floor_read"),
    "decode_int8": (1.5, "floor_read"),
    "decode_one_rank": (1.0, "floor_read"),
    "prefill": (1.7, "floor_fma"),
}
RATES = {"floor_fma": "GFLOP/s", "floor_read": "GB/s", "floor_memcpy": "GB/s"}
# Odd and large sizes, and the workload whose cost for each unit of work they are held against.
NEIGHBOURS = {
    "attention_4095": "attention",
    "attention_9_heads": "attention",
    "train_tp_odd": "train_tp_even",
    "train_fsdp_odd": "train_fsdp_even",
    "decode_odd": "decode_even",
    "all_reduce_2047": "all_reduce_16m",
    "all_to_all_2047": "all_to_all_16m",
    "attention_1_head_10x": "attention_1_head",
    "attention_alibi_10x": "attention_alibi",
    "train_1_layer_10x": "train_1_layer",
    "decode_10x": "decode",
    "decode_int8_10x": "decode_int8",
    "prefill_10x": "prefill",
    "train_pp_10x": "train_pp",
    "train_bfloat16": "train_tp",
    "train_auto": "train_tp",
    "all_reduce_160m": "all_reduce_16m",
    "embedding_bag_10x": "embedding_bag",
    "table_sparse_10x": "table_sparse",
    "table_dense": "table_sparse",
    "selection_10x": "selection",
    "sort_10x": "sort",
    "gradient_penalty_10x": "gradient_penalty",
    "capture_10x": "capture",
    "experts_10x": "experts",
    "experts_256": "experts_16",
    "convolution_10x": "convolution",
    "fft_10x": "fft",
    "fft_prime": "fft",
}
ONE_PROCESS = {"first_plan", "simulate", "floor_first_plan", "floor_simulate", "floor_swap"}
ONE_PROCESS |= {"train_one_rank", "decode_one_rank"}
ONLY_IN_LLAMA_CPP = {"decode_bfloat16", "decode_int8", "prefill"}
IN_LLAMA_CPP = ONLY_IN_LLAMA_CPP | {"decode", "decode_one_rank"}
IN_JAX = {"dispatch", "all_reduce_4k", "train_tp", "train_fsdp", "decode"}
IN_JAX |= {name for name in TARGETS if name.endswith("_16m")}


@dataclass(frozen=True, order=True)
class Result:
    seconds: float
    work: float = 0
    peak_bytes: int = 0


Results = dict[str, Result]
Rounds = dict[str, list[Result]]
ABSENT = Result(math.inf)


def run(command: list[str], names: list[str], rounds: Rounds) -> None:
    """Runs the workloads, and adds their results to `rounds`."""
    if not names:
        return
    print("running", *command, *names, file=sys.stderr, flush=True)
    try:
        done = subprocess.run(command + names, check=True, stdout=subprocess.PIPE, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"compare.py: {error}")
    lines = [line for line in done.stdout.splitlines() if line.startswith("{")]
    rows = {row["name"]: row for row in map(json.loads, lines)}
    for name in names:
        if name not in rows:
            sys.exit(f"compare.py: `{' '.join(command)}` gave no time for {name}")
        row = rows[name]
        result = Result(row["seconds"], row.get("work", 0), row.get("peak_bytes", 0))
        rounds.setdefault(name, []).append(result)


def run_on_ranks(command: list[str], names: list[str], rounds: Rounds) -> None:
    run(["mpirun", "-n", "2", *command], [n for n in names if n not in ONE_PROCESS], rounds)
    run(command, [n for n in names if n in ONE_PROCESS], rounds)


def run_sides(args: argparse.Namespace, names: list[str], floor: str, sides: list[Rounds]) -> None:
    """Runs workloads that share a floor once on Tessera, and on each peer that has them."""
    run_on_ranks([args.tessera], [*names, floor], sides[0])
    if args.llama_bench:
        llama_cpp = [args.torch, str(HERE / "peers/llama_cpp_bench.py"), args.llama_bench]
        run(llama_cpp, [name for name in names if name in IN_LLAMA_CPP], sides[3])
    in_torch = [name for name in names if name not in ONLY_IN_LLAMA_CPP]
    run_on_ranks([args.torch, str(HERE / "peers/torch_bench.py")], in_torch, sides[1])
    in_jax = [name for name in names if name in IN_JAX]
    run([args.jax, str(HERE / "peers/jax_bench.py")], in_jax, sides[2])


def medians(rounds: Rounds) -> Results:
    return {name: sorted(results)[len(results) // 2] for name, results in rounds.items()}


def figure(value: float) -> str:
    """Three digits, without an exponent."""
    if math.isinf(value):
        return ""
    return f"{value:,.{max(0, 2 - math.floor(math.log10(value)))}f}"


def print_table(header: list[str], rows: list[list[str]]) -> None:
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(row) + " |")
    print()


def floor_seconds(result: Result, floor: Result) -> float:
    """A floor with work is a rate, and one without is a time."""
    return floor.seconds * result.work / floor.work if floor.work else floor.seconds


def compare(names: list[str], ours: Results, peers: list[Results]) -> list[Bar]:
    bars, rows = [], []
    for name in names:
        target, floor_name = TARGETS[name]
        own, floor = ours[name].seconds, floor_seconds(ours[name], ours[floor_name])
        theirs = [peer.get(name, ABSENT).seconds for peer in peers]
        bars.append(Bar(name, min(theirs) / own, target))
        times = [figure(1e3 * seconds) for seconds in (own, *theirs)]
        ratios = [figure(bars[-1].speed_up), str(target), figure(1e3 * floor), figure(own / floor)]
        rows.append([f"`{name}`", *times, *ratios])
    sides = ["Tessera, ms", "PyTorch, ms", "JAX, ms", "llama.cpp, ms"]
    print_table(["Name", *sides, "Speed-up", "Target", "Floor, ms", "Over floor"], rows)
    rates = [
        f"`{name}` {figure(ours[name].work / ours[name].seconds / 1e9)} {unit}"
        for name, unit in RATES.items()
        if name in ours
    ]
    if rates:
        print(f"Both cores together: {', '.join(rates)}.\n")
    return bars


def print_neighbours(ours: Results) -> None:
    rows = []
    for name, neighbour in NEIGHBOURS.items():
        own, other = ours[name], ours[neighbour]
        work = own.work / other.work
        ratios = [work, own.seconds / other.seconds / work, own.peak_bytes / other.peak_bytes]
        rows.append([f"`{name}`", figure(1e3 * own.seconds), f"`{neighbour}`"])
        rows[-1] += map(figure, ratios)
    print_table(["Name", "ms", "Against", "Work", "Time for each unit", "Peak memory"], rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="compare only these, and leave the plot alone")
    parser.add_argument("--tessera", default=str(HERE.parent / "build/bin/tessera-bench"))
    parser.add_argument("--torch", required=True, help="a Python that has PyTorch")
    parser.add_argument("--jax", required=True, help="a Python that has JAX")
    parser.add_argument("--llama-bench", help="llama.cpp's program; --torch then needs gguf")
    parser.add_argument("--rounds", type=int, default=5, help="each side counts its median")
    parser.add_argument("--sizes", action="store_true", help="add the odd and large sizes, once")
    parser.add_argument("--plot", type=Path, default=HERE.parent / "docs/benchmarks.svg")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in TARGETS]:
        parser.error(f"{unknown[0]} is no workload; use {', '.join(TARGETS)}")
    if args.rounds < 1:
        parser.error(f"--rounds is {args.rounds}; give 1 or more")
    for flag in ("tessera", "torch", "jax"):
        if shutil.which(path := getattr(args, flag)) is None:
            parser.error(f"--{flag} is {path}, which is no program; give the path of one")
    os.environ.update(OMPI_ALLOW_RUN_AS_ROOT="1", OMPI_ALLOW_RUN_AS_ROOT_CONFIRM="1")

    names = args.names or [n for n in TARGETS if args.llama_bench or n not in ONLY_IN_LLAMA_CPP]
    if not args.llama_bench and (lone := ONLY_IN_LLAMA_CPP.intersection(names)):
        parser.error(f"the only peer of {min(lone)} is llama.cpp; add --llama-bench")
    sides: list[Rounds] = [{}, {}, {}, {}]
    # A shared machine's speed changes within a minute, so what is compared runs close together.
    for floor in dict.fromkeys(TARGETS[name][1] for name in names):
        for _ in range(args.rounds):
            run_sides(args, [name for name in names if TARGETS[name][1] == floor], floor, sides)

    ours, *peers = map(medians, sides)
    bars = compare(names, ours, peers)
    if not args.names:
        args.plot.write_text(draw(bars), encoding="utf-8")
    if args.sizes:
        once: Rounds = {}
        pairs = [name for pair in NEIGHBOURS.items() for name in reversed(pair)]
        run_on_ranks([args.tessera], list(dict.fromkeys(pairs)), once)
        print_neighbours(medians(once))
    short = [bar.name for bar in bars if bar.speed_up < bar.target]
    print(f"Short of the target: {', '.join(short)}." if short else "Every target is met.")
    return 1 if short else 0


if __name__ == "__main__":
    sys.exit(main())
