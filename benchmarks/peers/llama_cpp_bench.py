#!/usr/bin/env python3
"""The decoding workloads on llama.cpp with two threads: llama_cpp_bench.py LLAMA_BENCH NAME..."""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import numpy as np

LAYERS, WIDTH, HIDDEN, HEADS, KV_HEADS, VOCABULARY = 12, 768, 2048, 12, 4, 32000
# Sixteen tokens after 120 lie around position 128.
DECODE = ["-p", "0", "-n", "16", "-d", "120"]
WORKLOADS = {
    "decode": ("F32", DECODE),
    "decode_one_rank": ("F32", DECODE),
    "decode_bfloat16": ("BF16", DECODE),
    "decode_int8": ("Q8_0", DECODE),
    "prefill": ("F32", ["-p", "512", "-n", "0"]),
}


def weight_shapes() -> dict[str, tuple[int, ...]]:
    keys = WIDTH // HEADS * KV_HEADS
    block: dict[str, tuple[int, ...]] = {
        "attn_norm": (WIDTH,),
        "attn_q": (WIDTH, WIDTH),
        "attn_k": (keys, WIDTH),
        "attn_v": (keys, WIDTH),
        "attn_output": (WIDTH, WIDTH),
        "ffn_norm": (WIDTH,),
        "ffn_gate": (HIDDEN, WIDTH),
        "ffn_up": (HIDDEN, WIDTH),
        "ffn_down": (WIDTH, HIDDEN),
    }
    shapes = {f"blk.{i}.{name}": shape for i in range(LAYERS) for name, shape in block.items()}
    table = (VOCABULARY, WIDTH)
    return {**shapes, "token_embd": table, "output": table, "output_norm": (WIDTH,)}


def write_model(path: Path, type_name: str) -> None:
    """Random weights, and no tokenizer."""
    stored = gguf.GGMLQuantizationType[type_name]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_context_length(2048)
    writer.add_block_count(LAYERS)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(VOCABULARY)
    writer.add_tokenizer_model("no_vocab")
    generator = np.random.default_rng(0)
    for name, shape in weight_shapes().items():
        if len(shape) == 1:
            writer.add_tensor(f"{name}.weight", np.ones(shape, np.float32))
            continue
        values = generator.uniform(-0.03, 0.03, shape).astype(np.float32)
        writer.add_tensor(f"{name}.weight", gguf.quantize(values, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for name in sys.argv[2:]:
            type_name, flags = WORKLOADS[name]
            model = Path(folder, f"{type_name}.gguf")
            if not model.exists():
                write_model(model, type_name)
            command = [sys.argv[1], "-m", str(model), "-t", "2", "-r", "5", "-o", "json", *flags]
            done = subprocess.run(command, check=True, capture_output=True, text=True)
            [row] = json.loads(done.stdout)
            seconds = statistics.median(row["samples_ns"]) / 1e9 / max(row["n_gen"], 1)
            print(json.dumps({"name": name, "seconds": seconds}), flush=True)


if __name__ == "__main__":
    main()
