#!/usr/bin/env python3
"""The workloads on PyTorch DTensor: mpirun -n 2 python torch_bench.py NAME...
On one GPU: python torch_bench.py --device cuda NAME..."""

import contextlib
import json
import os
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import (
    DeviceMesh,
    DTensor,
    Partial,
    Placement,
    Replicate,
    Shard,
    distribute_tensor,
    init_device_mesh,
)
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    loss_parallel,
    parallelize_module,
)

warnings.simplefilter("ignore")
RANK, RANKS = (
    int(os.environ.get("OMPI_COMM_WORLD_RANK", 0)),
    int(os.environ.get("OMPI_COMM_WORLD_SIZE", 1)),
)
ON_GPU = sys.argv[1:3] == ["--device", "cuda"]

Workload = Callable[[DeviceMesh], float]


def median_seconds(work: Callable[[], object], inner: int = 1, rounds: int = 5) -> float:
    finish = torch.cuda.synchronize if ON_GPU else lambda: None
    work()
    finish()
    samples = []
    for _ in range(rounds):
        if RANKS > 1:
            dist.barrier()
        start = time.perf_counter()
        for _ in range(inner):
            work()
        finish()
        samples.append((time.perf_counter() - start) / inner)
    return statistics.median(samples)


def placed(
    mesh: DeviceMesh, shape: tuple[int, ...], *placements: Placement, grad: bool = False
) -> DTensor:
    return distribute_tensor(
        torch.randn(shape) * 0.05, mesh, placements, src_data_rank=None
    ).requires_grad_(grad)


def rotate(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


class Block(nn.Module):
    def __init__(self, width: int, hidden: int, heads: int, kv_heads: int) -> None:
        super().__init__()
        self.depth = width // heads
        self.norm1, self.norm2 = nn.RMSNorm(width), nn.RMSNorm(width)
        self.q, self.o = nn.Linear(width, width, False), nn.Linear(width, width, False)
        self.k, self.v = (nn.Linear(width, kv_heads * self.depth, False) for _ in range(2))
        self.gate, self.up = (nn.Linear(width, hidden, False) for _ in range(2))
        self.down = nn.Linear(hidden, width, False)
        self.cache: list[torch.Tensor] = []

    def forward(
        self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, start: int | None
    ) -> torch.Tensor:
        h = self.norm1(x)
        q, k, v = (
            p(h).unflatten(-1, (-1, self.depth)).transpose(1, 2) for p in (self.q, self.k, self.v)
        )
        q, k = rotate(q, cos, sin), rotate(k, cos, sin)
        if start is not None:
            self.cache = self.cache or [
                k.new_empty(1, k.shape[1], max(256, 2 * start), self.depth).normal_()
                for _ in range(2)
            ]
            self.cache[0][:, :, start : start + 1], self.cache[1][:, :, start : start + 1] = k, v
            k, v = (c[:, :, : start + 1] for c in self.cache)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=start is None, enable_gqa=True)
        x = x + self.o(y.transpose(1, 2).flatten(2))
        h = self.norm2(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


class Llama(nn.Module):
    def __init__(
        self, layers: int, width: int, hidden: int, heads: int, kv_heads: int, vocab: int
    ) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.norm, self.head = (
            nn.Embedding(vocab, width),
            nn.RMSNorm(width),
            nn.Linear(width, vocab, False),
        )
        self.blocks = nn.ModuleList(Block(width, hidden, heads, kv_heads) for _ in range(layers))
        angles = torch.outer(torch.arange(2048.0), 1e4 ** -torch.arange(0, 1, 2 * heads / width))
        self.cos, self.sin = angles.cos(), angles.sin()

    def forward(self, tokens: torch.Tensor, start: int | None = None) -> torch.Tensor:
        x, at = self.embed(tokens), slice(start or 0, (start or 0) + tokens.shape[1])
        for block in self.blocks:
            x = block(x, self.cos[at], self.sin[at], start)
        return self.head(self.norm(x))


def tensor_parallel(model: Llama, mesh: DeviceMesh) -> nn.Module:
    plan = {f"blocks.*.{name}": ColwiseParallel() for name in ("q", "k", "v", "gate", "up")}
    plan |= {f"blocks.*.{name}": RowwiseParallel() for name in ("o", "down")}
    plan |= {
        "embed": RowwiseParallel(input_layouts=Replicate()),
        "head": ColwiseParallel(use_local_output=False),
    }
    return parallelize_module(model, mesh, plan, src_data_rank=None)


def dispatch(mesh: DeviceMesh) -> float:
    a, b = placed(mesh, (8, 8), Shard(0)), placed(mesh, (8, 8), Shard(0))
    return median_seconds(lambda: a + b, 2000)


def moving(side: int, source: Placement, target: Placement, inner: int) -> Workload:
    def workload(mesh: DeviceMesh) -> float:
        shape = (side, side)
        x = (
            DTensor.from_local(torch.randn(shape), mesh, [source])
            if source.is_partial()
            else placed(mesh, shape, source)
        )
        return median_seconds(lambda: x.redistribute(mesh, [target]).to_local(), inner)

    return workload


def attention(mesh: DeviceMesh) -> float:
    q, k, v = (torch.randn(1, 8 // RANKS, 4096, 64, requires_grad=True) for _ in range(3))
    return median_seconds(
        lambda: F.scaled_dot_product_attention(q, k, v, is_causal=True).sum().backward(), rounds=3
    )


def training(style: str) -> Workload:
    def workload(mesh: DeviceMesh) -> float:
        model = Llama(4, 512, 1408, 8, 4, 8192)
        if style == "tp":
            tensor_parallel(model, mesh)
        elif style == "fsdp":
            for part in [*model.blocks, model]:
                fully_shard(part, mesh=mesh)
        kinds = [
            [p for p in model.parameters() if isinstance(p, DTensor) == kind]
            for kind in (True, False)
        ]
        optimizer = torch.optim.AdamW([{"params": ps} for ps in kinds if ps], 1e-4, fused=True)
        tokens = torch.randint(8192, (4 if style == "tp" else 4 // RANKS, 257))

        def step() -> None:
            with loss_parallel() if style == "tp" else contextlib.nullcontext():
                F.cross_entropy(
                    model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten()
                ).backward()
            optimizer.step()
            optimizer.zero_grad()

        return median_seconds(step, rounds=3)

    return workload


class Stage(nn.Module):
    """This rank's blocks, with the embedding on the first rank and the head on the last."""

    def __init__(self, model: Llama) -> None:
        super().__init__()
        share = len(model.blocks) // RANKS
        self.first = model.embed if RANK == 0 else nn.Identity()
        self.blocks = model.blocks[RANK * share : (RANK + 1) * share]
        self.last = nn.Sequential(model.norm, model.head) if RANK == RANKS - 1 else nn.Identity()
        self.cos, self.sin = model.cos, model.sin

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = self.first(x)
        for block in self.blocks:
            x = block(x, self.cos[: x.shape[1]], self.sin[: x.shape[1]], None)
        return self.last(x)


def train_pp(_: DeviceMesh) -> float:
    part, tokens = Stage(Llama(4, 512, 1408, 8, 4, 1024)), torch.randint(1024, (8, 257))
    schedule = Schedule1F1B(
        PipelineStage(part, RANK, RANKS, torch.device("cpu")),
        8,
        loss_fn=lambda y, target: F.cross_entropy(y.flatten(0, 1), target.flatten()),
    )
    optimizer = torch.optim.AdamW(part.parameters(), 1e-4, fused=True)

    def step() -> None:
        schedule.step(*[tokens[:, :-1]] * (RANK == 0), target=tokens[:, 1:])
        optimizer.step()
        optimizer.zero_grad()

    return median_seconds(step, rounds=3)


@torch.no_grad()
def decode(mesh: DeviceMesh) -> float:
    model, token = tensor_parallel(Llama(12, 768, 2048, 12, 4, 32000), mesh), torch.tensor([[1]])
    return median_seconds(lambda: model(token, 128).full_tensor().argmax(), 5)


@torch.no_grad()
def decode_one_rank(_: DeviceMesh) -> float:
    model, token = Llama(12, 768, 2048, 12, 4, 32000), torch.tensor([[1]])
    return median_seconds(lambda: model(token, 128).argmax(), 5)


BILLION = (22, 2048, 5632, 32, 4, 32000)


def gpu_attention(with_backward: bool) -> Workload:
    def workload(_: DeviceMesh) -> float:
        shape = (1, 32, 8192, 128)
        q, k, v = (torch.randn(shape).bfloat16().requires_grad_(with_backward) for _ in range(3))

        def step() -> None:
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
            if with_backward:
                torch.autograd.grad(y.sum(), (q, k, v))

        return median_seconds(step, 10)

    return workload


def in_bfloat16(model: Llama) -> Llama:
    model.cos, model.sin = model.cos.bfloat16(), model.sin.bfloat16()
    return model


def gpu_train(mesh: DeviceMesh) -> float:
    model, tokens = in_bfloat16(Llama(*BILLION)), torch.randint(BILLION[-1], (8, 2049))
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def step() -> None:
        with torch.autocast(mesh.device_type, torch.bfloat16):
            logits = model(tokens[:, :-1])
        loss = F.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()

    return median_seconds(step, rounds=3)


@torch.no_grad()
def gpu_decode(_: DeviceMesh) -> float:
    model, token = in_bfloat16(Llama(*BILLION)).bfloat16(), torch.tensor([[1]])
    return median_seconds(lambda: model(token, 1024).argmax().item(), 5)


def simulated(work: Callable[[], float]) -> Workload:
    def workload(_: DeviceMesh) -> float:
        from torch.distributed._local_tensor import LocalTensorMode

        with LocalTensorMode(64):
            return work()

    return workload


def simulate() -> float:
    mesh = init_device_mesh("cpu", (8, 8))
    x = placed(mesh, (64, 64), Shard(0), Replicate())
    up, down = (
        placed(mesh, (64, 128), Replicate(), Shard(1), grad=True),
        placed(mesh, (128, 64), Replicate(), Shard(0), grad=True),
    )

    def step() -> None:
        (F.gelu(x @ up) @ down).square().mean().backward()
        for w in (up, down):
            w.grad.redistribute(mesh, w.placements)
            w.grad = None

    return median_seconds(step, rounds=3)


def first_plan(_: DeviceMesh) -> float:
    mesh = init_device_mesh("cpu", (2, 2, 2, 2))
    pairs = [
        (
            placed(mesh, (4, 4 * n, 16), Shard(0), Shard(1), Shard(2), Replicate()),
            placed(mesh, (4, 16, 16), Replicate(), Shard(2), Shard(0), Shard(1)),
        )
        for n in range(1, 5)
    ]
    return median_seconds(lambda: torch.bmm(*pairs.pop()), rounds=3)


def embedding_bag(_: DeviceMesh) -> float:
    """DTensor cannot cut this, so each rank does its share with no communication."""
    table = torch.randn(1_000_000 // RANKS, 64)
    indices = torch.randint(len(table), (8192 * 40 // RANKS,))
    offsets = torch.arange(0, len(indices), 40 // RANKS)
    return median_seconds(lambda: F.embedding_bag(indices, table, offsets, mode="sum"), 5)


def experts(_: DeviceMesh) -> float:
    """DTensor cannot route tokens, so each rank gives its own to all 16, with no communication."""
    count, width, hidden, top = 16, 512, 704, 2
    x = torch.randn(4096 // RANKS, width, requires_grad=True)
    router = nn.Linear(width, count, bias=False)
    shapes = [(width, hidden), (width, hidden), (hidden, width)]
    layers = [[nn.Linear(a, b, bias=False) for a, b in shapes] for _ in range(count)]

    def passes() -> None:
        weights, chosen = router(x).softmax(-1).topk(top)
        order = chosen.flatten().argsort()
        groups = x[order // top].split(chosen.flatten().bincount(minlength=count).tolist())
        answers = [
            down(F.silu(gate(rows)) * up(rows))
            for rows, (gate, up, down) in zip(groups, layers, strict=True)
        ]
        weighted = torch.cat(answers) * weights.flatten()[order, None]
        torch.zeros_like(x).index_add(0, order // top, weighted).sum().backward()

    return median_seconds(passes, rounds=3)


def convolution(_: DeviceMesh) -> float:
    """DTensor cannot cut overlapping windows, so each rank convolves its rows without a halo."""
    model = nn.Sequential()
    for _layer in range(4):
        model.extend([nn.Conv2d(32, 32, 3, padding=1), nn.ReLU()])
    model = model.to(memory_format=torch.channels_last)
    image = torch.randn(1, 512 // RANKS, 512, 32).permute(0, 3, 1, 2).requires_grad_()
    return median_seconds(lambda: model(image).sum().backward(), rounds=3)


def fft(_: DeviceMesh) -> float:
    """DTensor cannot cut a transform, so each rank transforms its slab, with no communication."""
    slab = torch.randn(256 // RANKS, 256, 256, dtype=torch.complex64)
    return median_seconds(lambda: torch.fft.fftn(slab))


WORKLOADS: dict[str, Workload] = {
    "dispatch": dispatch,
    "all_reduce_4k": moving(32, Partial(), Replicate(), 200),
    "all_reduce_16m": moving(2048, Partial(), Replicate(), 5),
    "reduce_scatter_16m": moving(2048, Partial(), Shard(0), 5),
    "all_gather_16m": moving(2048, Shard(0), Replicate(), 5),
    "all_to_all_16m": moving(2048, Shard(0), Shard(1), 5),
    "attention": attention,
    "train_tp": training("tp"),
    "train_fsdp": training("fsdp"),
    "train_one_rank": training("alone"),
    "decode_one_rank": decode_one_rank,
    "train_pp": train_pp,
    "experts": experts,
    "convolution": convolution,
    "fft": fft,
    "decode": decode,
    "embedding_bag": embedding_bag,
    "simulate": simulated(simulate),
    "first_plan": first_plan,
    "gpu_attention_forward": gpu_attention(False),
    "gpu_attention": gpu_attention(True),
    "gpu_train": gpu_train,
    "gpu_decode": gpu_decode,
}

if __name__ == "__main__":
    if ON_GPU:
        torch.set_default_device("cuda")
        dist.init_process_group("nccl", rank=0, world_size=1, store=dist.HashStore())
    elif RANKS > 1:
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        store = f"file://{tempfile.gettempdir()}/torch-bench-{os.getppid()}"
        dist.init_process_group("gloo", store, world_size=RANKS, rank=RANK)
    else:
        import torch.testing._internal.distributed.fake_pg  # noqa: F401

        dist.init_process_group("fake", rank=0, world_size=64, store=dist.HashStore())
    world = init_device_mesh("cuda" if ON_GPU else "cpu", (RANKS,))
    for name in sys.argv[3 if ON_GPU else 1 :]:
        torch.set_num_threads(2 if name.endswith("one_rank") else 1)
        seconds = WORKLOADS[name](world)
        if RANK == 0:
            print(json.dumps({"name": name, "seconds": seconds}), flush=True)
    dist.destroy_process_group()
    # Python's own shutdown can abort in a thread of gloo, which would cost the whole comparison.
    os._exit(0)
