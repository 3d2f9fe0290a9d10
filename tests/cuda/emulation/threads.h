#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include <vector_types.h>

namespace emulation {

/// Of the kernel thread that is running. One runs at a time in the whole process.
struct Place {
  uint3 thread;
  uint3 block;
  dim3 threads;
  dim3 blocks;
};
inline constinit Place place = {};

/// Calls `body` for each thread. Each runs as far as it can before the next one starts, and every
/// other launch takes blocks and threads backwards, so that a missing barrier shows.
void run_grid(dim3 blocks, dim3 threads, size_t shared_bytes, const std::function<void()>& body);

/// In its block.
unsigned thread_number();
/// The block's dynamic shared memory.
std::span<std::byte> dynamic_shared_memory();

void block_barrier();

/// Lanes pass values to each other by writing here, calling `warp_barrier` and then reading.
constexpr size_t kWarpBoardBytes = 9216;
void* warp_board();
void warp_barrier();

unsigned vote_in_warp(unsigned lanes, bool vote);
/// The `bits` of the lane whose number differs by `distance` in an exclusive or.
uint64_t exchange_in_warp(unsigned lanes, uint64_t bits, int distance);

}  // namespace emulation
