#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <map>
#include <utility>

#include "tests/cuda/emulation/machine.h"

namespace emulation {
namespace {

/// In the top bits of a device address, where no processor allows it.
constexpr uintptr_t kTag = uintptr_t{0x6D5A} << 48;
constexpr size_t kGuard = 256;
/// NaN in every floating dtype, and -1 in the signed ones.
constexpr unsigned char kPoison = 0xFF;
constexpr unsigned char kGuardByte = 0xFB;

struct Allocation {
  size_t bytes;
  int gpu;
};
using Allocations = std::map<uintptr_t, Allocation>;

struct Memory {
  Allocations on_gpus;
  Allocations pinned;
  std::map<int, int64_t> used;
  std::vector<int64_t> sizes;
};

Memory& memory() {
  static auto* const instance = new Memory;
  return *instance;
}

uintptr_t number_of(const void* address) { return reinterpret_cast<uintptr_t>(address); }

// NOLINTNEXTLINE(performance-no-int-to-ptr): the tag is arithmetic on addresses.
std::byte* pointer_to(uintptr_t address) { return reinterpret_cast<std::byte*>(address); }

bool holds(const Allocations& all, uintptr_t address, size_t bytes) {
  auto found = all.upper_bound(address);
  if (found == all.begin()) return false;
  --found;
  return address + bytes <= found->first + found->second.bytes;
}

uintptr_t allocate_guarded(size_t bytes) {
  void* block = nullptr;
  if (posix_memalign(&block, kGuard, bytes + 2 * kGuard) != 0) return 0;
  auto* data = static_cast<unsigned char*>(block) + kGuard;
  std::memset(block, kGuardByte, kGuard);
  std::memset(data, kPoison, bytes);
  std::memset(data + bytes, kGuardByte, kGuard);
  return number_of(data);
}

void free_guarded(uintptr_t address, size_t bytes) {
  const auto intact = [](const std::byte* guard) {
    return std::all_of(guard, guard + kGuard,
                       [](std::byte b) { return b == std::byte{kGuardByte}; });
  };
  std::byte* data = pointer_to(address);
  if (!intact(data - kGuard) || !intact(data + bytes)) {
    violation("something wrote outside an allocation of " + std::to_string(bytes) + " bytes");
  }
  std::free(data - kGuard);
}

}  // namespace

void* allocate_on_gpu(size_t bytes) {
  int64_t& used = memory().used[current_gpu()];
  if (static_cast<int64_t>(bytes) > controls.memory_of_a_gpu - used) return nullptr;
  const uintptr_t address = allocate_guarded(bytes);
  if (address == 0) return nullptr;
  used += static_cast<int64_t>(bytes);
  ++controls.device_allocations;
  memory().sizes.push_back(static_cast<int64_t>(bytes));
  memory().on_gpus[address | kTag] = {bytes, current_gpu()};
  return pointer_to(address | kTag);
}

std::vector<int64_t> take_allocations() {
  const Lock lock = lock_machine();
  return std::exchange(memory().sizes, {});
}

void free_on_gpu(void* address) {
  const auto found = memory().on_gpus.extract(number_of(address));
  if (!found) return violation("cudaFree of an address that cudaMalloc did not give");
  memory().used[found.mapped().gpu] -= static_cast<int64_t>(found.mapped().bytes);
  free_guarded(found.key() ^ kTag, found.mapped().bytes);
}

int64_t bytes_on_gpu(int gpu) { return memory().used[gpu]; }

bool is_on_gpu(const void* address) { return number_of(address) >> 48 == kTag >> 48; }

std::byte* resolve(const void* address, size_t bytes, const char* call) {
  if (holds(memory().on_gpus, number_of(address), bytes))
    return pointer_to(number_of(address) ^ kTag);
  violation(
      std::string(call) + ": " + std::to_string(bytes) + " bytes " +
      (is_on_gpu(address) ? "are in no live allocation" : "of the host where the GPU's must be"));
  return nullptr;
}

void resolve_words(uint64_t* words, size_t count) {
  // An address of freed memory keeps its tag, and crashes the kernel that uses it.
  for (size_t i = 0; i < count; ++i) {
    if (words[i] >> 48 == kTag >> 48 && holds(memory().on_gpus, words[i], 0)) words[i] ^= kTag;
  }
}

void* allocate_pinned(size_t bytes) {
  const uintptr_t address = allocate_guarded(bytes);
  if (address != 0) memory().pinned[address] = {bytes, current_gpu()};
  return pointer_to(address);
}

void free_pinned(void* address) {
  const auto found = memory().pinned.extract(number_of(address));
  if (!found) return violation("cudaFreeHost of an address that cudaHostAlloc did not give");
  free_guarded(found.key(), found.mapped().bytes);
}

bool is_pinned(const void* address, size_t bytes) {
  return holds(memory().pinned, number_of(address), bytes);
}

}  // namespace emulation
