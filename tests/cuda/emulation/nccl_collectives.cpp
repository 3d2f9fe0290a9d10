// NCCL's data movement. Reductions have its ways: they round at each step, start at another member
// for each stretch, and drop NaN under max and min.

#include <cmath>
#include <cstring>
#include <numeric>

#include "tests/cuda/emulation/nccl_communicator.h"

namespace emulation {
namespace {

using Channel = Links::Channel;
using Payloads = std::vector<std::string>;

size_t size_of(ncclDataType_t type) {
  constexpr size_t kSizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
  return kSizes[type];
}

std::string name_of(const char* kind, size_t count, ncclDataType_t type, int detail = 0) {
  return kind + (" of " + std::to_string(count)) + " of type " + std::to_string(type) + " with " +
         std::to_string(detail);
}

void deliver(const std::string& payload, void* to) {
  if (payload.empty()) return;
  if (std::byte* target = resolve(to, payload.size(), "NCCL"))
    std::memcpy(target, payload.data(), payload.size());
}

/// `Wide` is the type of the arithmetic.
template <class T, class Wide>
std::string reduce_as(const Payloads& terms, ncclRedOp_t op) {
  std::string result = terms[0];
  for (size_t at = 0; at < result.size(); at += sizeof(T)) {
    T value{};
    for (size_t step = 0; step < terms.size(); ++step) {
      T term;
      std::memcpy(static_cast<void*>(&term), terms[(at / 64 + 1 + step) % terms.size()].data() + at,
                  sizeof term);
      const bool wins = std::isnan(static_cast<double>(Wide(value))) ||
                        (op == ncclMax ? term > value : term < value);
      if (step > 0 && (op == ncclSum || op == ncclProd)) {
        value = static_cast<T>(op == ncclSum ? Wide(value) + Wide(term) : Wide(value) * Wide(term));
      } else if (step == 0 || wins) {
        value = term;
      }
    }
    std::memcpy(result.data() + at, &value, sizeof value);
  }
  return result;
}

std::string reduce(const Payloads& terms, ncclDataType_t type, ncclRedOp_t op) {
  if (op == ncclAvg) violation("NCCL: avg, which is not emulated");
  switch (type) {
    case ncclUint8:
      return reduce_as<uint8_t, uint64_t>(terms, op);
    case ncclInt32:
      return reduce_as<int32_t, uint64_t>(terms, op);
    case ncclInt64:
      return reduce_as<int64_t, uint64_t>(terms, op);
    case ncclFloat16:
      return reduce_as<__half, float>(terms, op);
    case ncclBfloat16:
      return reduce_as<__nv_bfloat16, float>(terms, op);
    case ncclFloat32:
      return reduce_as<float, float>(terms, op);
    default:
      if (type != ncclFloat64) violation("NCCL: a type that is not emulated");
      return reduce_as<double, double>(terms, op);
  }
}

/// Buffers may overlap only as the header's "in place" says: with the smaller at `place`.
void check_overlap(const void* small, size_t bytes, const void* large, size_t parts, size_t place) {
  const auto first = reinterpret_cast<uintptr_t>(large);
  const auto at = reinterpret_cast<uintptr_t>(small);
  if (at < first + parts * bytes && first < at + bytes && at != first + place * bytes) {
    violation("NCCL: the buffers overlap, but not in place");
  }
}

/// Every member writes to every member: `bytes` from `from + member * step`.
ncclResult_t collective(ncclComm_t handle, cudaStream_t stream, std::string call, size_t count,
                        const void* from, size_t bytes, size_t step,
                        std::function<void(const Payloads&)> finish) {
  if (count == 0) return ncclSuccess;
  Operation operation{handle->state,       stream, std::move(call),  Channel::collective, {},
                      Channel::collective, {},     std::move(finish)};
  for (int member = 0; member < handle->state->size; ++member) {
    operation.outgoing.push_back({member, static_cast<const char*>(from) + member * step, bytes});
    operation.sources.push_back(member);
  }
  return submit(std::move(operation));
}

bool is_member(ncclComm_t handle, int peer) { return peer >= 0 && peer < handle->state->size; }

}  // namespace
}  // namespace emulation

using namespace emulation;

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

ncclResult_t ncclSend(const void* from, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t handle, cudaStream_t stream) {
  if (!is_member(handle, peer)) return ncclInvalidArgument;
  controls.nccl_direct_peers |= uint64_t{1} << peer;
  return submit({handle->state,
                 stream,
                 name_of("a message", count, type),
                 Channel::data,
                 {{peer, from, count * size_of(type)}},
                 Channel::readiness,
                 {peer},
                 [](const Payloads& /*nothing*/) {}});
}

ncclResult_t ncclRecv(void* to, size_t count, ncclDataType_t type, int peer, ncclComm_t handle,
                      cudaStream_t stream) {
  if (!is_member(handle, peer)) return ncclInvalidArgument;
  return submit({handle->state,
                 stream,
                 name_of("a message", count, type),
                 Channel::readiness,
                 {{peer, nullptr, 0}},
                 Channel::data,
                 {peer},
                 [to](const Payloads& data) { deliver(data[0], to); }});
}

ncclResult_t ncclBroadcast(const void* from, void* to, size_t count, ncclDataType_t type, int root,
                           ncclComm_t handle, cudaStream_t stream) {
  if (!is_member(handle, root)) return ncclInvalidArgument;
  const size_t bytes = handle->state->rank == root ? count * size_of(type) : 0;
  return collective(handle, stream, name_of("a broadcast", count, type, root), count, from, bytes,
                    0, [to, root](const Payloads& all) { deliver(all[root], to); });
}

ncclResult_t ncclAllGather(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclComm_t handle, cudaStream_t stream) {
  const size_t bytes = count * size_of(type);
  check_overlap(from, bytes, to, handle->state->size, handle->state->rank);
  return collective(handle, stream, name_of("an all-gather", count, type), count, from, bytes, 0,
                    [to](const Payloads& all) {
                      deliver(std::accumulate(all.begin(), all.end(), std::string()), to);
                    });
}

ncclResult_t ncclAllReduce(const void* from, void* to, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t handle, cudaStream_t stream) {
  const size_t bytes = count * size_of(type);
  check_overlap(from, bytes, to, 1, 0);
  controls.nccl_reduced_item = static_cast<int64_t>(size_of(type));
  return collective(handle, stream, name_of("an all-reduce", count, type, op), count, from, bytes,
                    0, [=](const Payloads& terms) { deliver(reduce(terms, type, op), to); });
}

ncclResult_t ncclReduceScatter(const void* from, void* to, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t handle, cudaStream_t stream) {
  const size_t bytes = count * size_of(type);
  controls.nccl_reduced_item = static_cast<int64_t>(size_of(type));
  check_overlap(to, bytes, from, handle->state->size, handle->state->rank);
  return collective(handle, stream, name_of("a reduce-scatter", count, type, op), count, from,
                    bytes, bytes,
                    [=](const Payloads& terms) { deliver(reduce(terms, type, op), to); });
}

// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
