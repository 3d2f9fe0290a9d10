// The runtime's streams and events, and the work that is queued on them.

#include <cstring>
#include <map>
#include <set>
#include <thread>
#include <vector>

#include "tests/cuda/emulation/machine.h"
#include "tests/cuda/emulation/shim.h"

// NOLINTNEXTLINE(readability-identifier-naming): the runtime's header names it.
struct CUevent_st {
  int gpu = emulation::current_gpu();
  std::shared_ptr<emulation::Queue> queue;
  uint64_t position = 0;
  int queries = 0;
};

namespace emulation {
namespace {

struct Streams {
  std::set<cudaStream_t> alive;
  /// A destroyed stream still does what it had queued.
  std::vector<std::shared_ptr<Queue>> destroyed;
  std::map<std::pair<int, const void*>, size_t> shared_bytes;
};

Streams& streams() {
  static auto* const instance = new Streams;
  return *instance;
}

bool is_ampere() { return std::getenv("EMULATED_AMPERE") != nullptr; }

void wait_for(const std::shared_ptr<Queue>& queue, uint64_t position, Lock& lock) {
  while (!queue->advance(position)) {
    lock.unlock();
    std::this_thread::sleep_for(std::chrono::microseconds(50));
    lock.lock();
  }
}

/// One side of a copy. Null, after a violation, if it is not where `on_gpu` says.
std::byte* side_of_copy(const void* address, size_t bytes, bool on_gpu) {
  if (on_gpu) return resolve(address, bytes, "cudaMemcpyAsync");
  if (!is_on_gpu(address)) return static_cast<std::byte*>(const_cast<void*>(address));
  violation("cudaMemcpyAsync: an address of the GPU where the host's must be");
  return nullptr;
}

}  // namespace

void Queue::push(Task task) {
  tasks.push_back(std::move(task));
  ++queued;
}

bool Queue::advance(uint64_t position) {
  for (; finished < position; ++finished) {
    if (!tasks.front()()) return false;
    tasks.pop_front();
  }
  return true;
}

std::shared_ptr<Queue> queue_of(cudaStream_t stream, const char* call) {
  if (!streams().alive.contains(stream)) {
    violation(std::string(call) + ": the default stream, or one that does not exist");
    return nullptr;
  }
  if (stream->queue->gpu == current_gpu()) return stream->queue;
  violation(std::string(call) + ": the stream belongs to another GPU than the thread's");
  return nullptr;
}

cudaError_t queue_kernel(const cudaLaunchConfig_t& config, const void* kernel,
                         const void* arguments, size_t bytes,
                         const std::function<void(const void*)>& run) {
  const Lock lock = lock_machine();
  const std::shared_ptr<Queue> queue = queue_of(config.stream, "cudaLaunchKernelEx");
  dim3 blocks = config.gridDim;
  const dim3 threads = config.blockDim;
  const uint64_t in_block = uint64_t{threads.x} * threads.y * threads.z;
  if (!queue || in_block == 0 || in_block > 1024 || threads.z > 64 || blocks.x - 1 >= 0x7fffffffU ||
      blocks.y - 1 >= 65535 || blocks.z - 1 >= 65535 || bytes > 4096) {
    violation("cudaLaunchKernelEx: the grid or the arguments pass the limits");
    return cudaErrorInvalidConfiguration;
  }
  const size_t shared_bytes = config.dynamicSmemBytes;
  if (shared_bytes > std::max<size_t>(48 << 10, streams().shared_bytes[{current_gpu(), kernel}])) {
    violation("cudaLaunchKernelEx: more shared memory than the kernel has asked for");
    return cudaErrorInvalidValue;
  }
  ++controls.launches;
  if (const char* most = std::getenv("EMULATED_MOST_BLOCKS"); most && shared_bytes == 0)
    blocks.x = std::min<unsigned>(blocks.x, std::stoi(most));
  std::vector<uint64_t> words((bytes + 7) / 8);
  std::memcpy(words.data(), arguments, bytes);
  queue->push([=, words = std::move(words)]() mutable {
    resolve_words(words.data(), words.size());
    run_grid(blocks, threads, shared_bytes, [&] { run(words.data()); });
    return true;
  });
  return cudaSuccess;
}

}  // namespace emulation

using namespace emulation;

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attribute, int value) {
  // The least that a GPU since Ampere gives a block, and what Hopper does.
  const int most = is_ampere() ? 99 << 10 : 227 << 10;
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize || value > most)
    return cudaErrorInvalidValue;
  const Lock lock = lock_machine();
  streams().shared_bytes[{current_gpu(), kernel}] = value;
  return cudaSuccess;
}

// The library asks only about the kernel whose limit tells the architectures apart.
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* /*kernel*/) {
  attributes->maxThreadsPerBlock = is_ampere() ? 32 : 128;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int /*priority*/) {
  if (flags != cudaStreamNonBlocking) violation("a blocking stream, which is not emulated");
  const Lock lock = lock_machine();
  *stream = new CUstream_st{std::make_shared<Queue>(Queue{.gpu = current_gpu()})};
  streams().alive.insert(*stream);
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const Lock lock = lock_machine();
  if (streams().alive.erase(stream) == 0) return cudaErrorInvalidResourceHandle;
  if (!stream->queue->tasks.empty()) streams().destroyed.push_back(stream->queue);
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  Lock lock = lock_machine();
  const std::shared_ptr<Queue> queue = queue_of(stream, "cudaStreamSynchronize");
  if (!queue) return cudaErrorInvalidResourceHandle;
  ++controls.host_waits;
  wait_for(queue, queue->queued, lock);
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  Lock lock = lock_machine();
  ++controls.host_waits;
  std::vector<std::shared_ptr<Queue>> all = streams().destroyed;
  for (cudaStream_t stream : streams().alive) all.push_back(stream->queue);
  for (const std::shared_ptr<Queue>& queue : all) {
    if (queue->gpu == current_gpu()) wait_for(queue, queue->queued, lock);
  }
  std::erase_if(streams().destroyed, [](const auto& queue) { return queue->tasks.empty(); });
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  const Lock lock = lock_machine();
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const Lock lock = lock_machine();
  const std::shared_ptr<Queue> queue = queue_of(stream, "cudaEventRecord");
  if (!queue || queue->gpu != event->gpu) return cudaErrorInvalidResourceHandle;
  *event = {event->gpu, queue, queue->queued};
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  // One who keeps asking is waiting.
  constexpr int kPatience = 8;
  controls.driver_is_locked.wait(true);
  const Lock lock = lock_machine();
  if (!event->queue) return cudaSuccess;
  if (++event->queries > kPatience) event->queue->advance(event->position);
  return event->queue->finished >= event->position ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  Lock lock = lock_machine();
  if (!event->queue || event->queue->finished >= event->position) return cudaSuccess;
  ++controls.host_waits;
  wait_for(event->queue, event->position, lock);
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  const Lock lock = lock_machine();
  const std::shared_ptr<Queue> queue = queue_of(stream, "cudaStreamWaitEvent");
  if (!queue) return cudaErrorInvalidResourceHandle;
  if (!event->queue || controls.drops_event_waits) return cudaSuccess;
  queue->push(
      [other = event->queue, position = event->position] { return other->advance(position); });
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  Lock lock = lock_machine();
  const std::shared_ptr<Queue> queue = queue_of(stream, "cudaMemcpyAsync");
  if (!queue) return cudaErrorInvalidResourceHandle;
  const bool to_gpu = kind != cudaMemcpyDeviceToHost;
  const bool from_gpu = kind != cudaMemcpyHostToDevice;
  const void* on_host = to_gpu ? from : to;
  const bool pinned = is_pinned(on_host, bytes);
  ++controls.launches;
  if (!to_gpu) controls.downloaded_bytes += static_cast<int64_t>(bytes);
  queue->push([=] {
    if (pinned && !is_pinned(on_host, bytes)) violation("pinned memory was freed before its copy");
    std::byte* target = side_of_copy(to, bytes, to_gpu);
    const std::byte* source = side_of_copy(from, bytes, from_gpu);
    if (!target || !source) return true;
    if (target < source + bytes && source < target + bytes)
      violation("cudaMemcpyAsync: the sides overlap");
    std::memmove(target, source, bytes);
    return true;
  });
  if (kind == cudaMemcpyDeviceToDevice || pinned) return cudaSuccess;
  // With pageable memory, the call may wait for the stream.
  ++controls.host_waits;
  wait_for(queue, queue->queued, lock);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* address, int value, size_t bytes, cudaStream_t stream) {
  const Lock lock = lock_machine();
  const std::shared_ptr<Queue> queue = queue_of(stream, "cudaMemsetAsync");
  if (!queue) return cudaErrorInvalidResourceHandle;
  ++controls.launches;
  queue->push([=] {
    if (std::byte* target = resolve(address, bytes, "cudaMemsetAsync"))
      std::memset(target, value, bytes);
    return true;
  });
  return cudaSuccess;
}

// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
