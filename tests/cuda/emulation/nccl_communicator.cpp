// NCCL's communicators and groups, in their blocking form.

#include "tests/cuda/emulation/nccl_communicator.h"

#include <algorithm>
#include <cstdio>
#include <random>
#include <utility>

namespace emulation {
namespace {

using Stage = Communicator::Stage;

thread_local int group_depth = 0;
thread_local std::vector<Operation> open_group;

void write_packets(const Operation& operation) {
  for (const auto& [peer, from, bytes] : operation.outgoing) {
    const auto* data =
        bytes > 0 ? reinterpret_cast<const char*>(resolve(from, bytes, "NCCL")) : nullptr;
    operation.communicator->links.send(peer, operation.writes,
                                       {operation.call, data ? std::string(data, bytes) : ""});
  }
}

/// Whether all have come. Calls to one peer match in order, so the inbox must stand still.
bool read_packets(Operation& operation) {
  while (operation.arrived.size() < operation.sources.size()) {
    const int source = operation.sources[operation.arrived.size()];
    std::deque<Links::Packet>& box = operation.communicator->links.inbox[{source, operation.reads}];
    if (box.empty()) return false;
    if (box.front().call != operation.call) {
      violation("NCCL: " + operation.call + " meets " + box.front().call + " of member " +
                std::to_string(source));
    }
    operation.arrived.push_back(std::move(box.front().payload));
    box.pop_front();
  }
  return true;
}

bool is_set(const char* name, std::string_view value) {
  const char* set = std::getenv(name);
  return set != nullptr && set == value;
}

/// A group's kernel on its stream.
struct Launch {
  std::shared_ptr<Queue> queue;
  uint64_t position;
  bool is_broadcast;
  bool started = false;
};

/// The calls of a group make progress together, and block their stream until all are done.
struct GroupTask {
  bool operator()() {
    Communicator& communicator = *operations[0].communicator;
    if (communicator.stage == Stage::aborted) return launch->started = true;
    if (controls.network_is_down) return false;
    if (previous && !previous->started) previous->queue->advance(previous->position);
    if (previous && !previous->started) return false;
    if (!std::exchange(launch->started, true)) std::ranges::for_each(operations, write_packets);
    bool complete = true;
    {
      const Lock lock(communicator.links.mutex);
      for (Operation& operation : operations) complete = read_packets(operation) && complete;
    }
    if (!complete) return false;
    for (const Operation& operation : operations) operation.finish(operation.arrived);
    communicator.under_way.pop_front();
    return true;
  }

  std::vector<Operation> operations;
  std::shared_ptr<Launch> launch = {};
  /// With NCCL_LAUNCH_ORDER_IMPLICIT, it cannot start before this one has.
  std::shared_ptr<Launch> previous = {};
};

ncclResult_t end_group() {
  if (open_group.empty()) return ncclSuccess;
  GroupTask task{std::exchange(open_group, {})};
  const Operation& first = task.operations[0];
  for (const Operation& operation : task.operations) {
    if (operation.stream != first.stream || operation.communicator != first.communicator) {
      violation("NCCL: a group on two streams or communicators, which is not emulated");
    }
  }
  const Lock lock = lock_machine();
  Communicator& communicator = *first.communicator;
  if (communicator.stage != Stage::ready) violation("NCCL: the communicator is not ready");
  if (communicator.gpu != current_gpu()) violation("NCCL: the communicator is another GPU's");
  const std::shared_ptr<Queue> queue = queue_of(first.stream, "NCCL");
  if (!queue) return ncclInvalidArgument;
  ++controls.nccl_groups;
  static auto* const latest = new std::map<int, std::shared_ptr<Launch>>;
  task.launch = std::make_shared<Launch>(
      Launch{queue, queue->queued + 1, first.call.starts_with("a broadcast")});
  const std::shared_ptr<Launch> before = std::exchange((*latest)[communicator.gpu], task.launch);
  if (is_set("NCCL_LAUNCH_ORDER_IMPLICIT", "1")) {
    task.previous = before;
  } else if (before && before->queue != queue && before->queue->finished < before->position &&
             !before->is_broadcast && !task.launch->is_broadcast) {
    violation("NCCL: collectives on two streams at once, without an order of launches");
  }
  queue->push(task);
  communicator.under_way.emplace_back(queue, queue->queued);
  return ncclSuccess;
}

bool all_said_goodbye(Communicator& communicator) {
  const Lock lock(communicator.links.mutex);
  for (int peer = 0; peer < communicator.size; ++peer) {
    if (communicator.links.inbox[{peer, Links::Channel::goodbye}].empty()) return false;
  }
  return true;
}

void sleep_briefly() { std::this_thread::sleep_for(std::chrono::microseconds(200)); }

void pump(ncclComm& handle) {
  Communicator& communicator = *handle.state;
  for (; !handle.stops; std::this_thread::sleep_for(std::chrono::milliseconds(1))) {
    if (!communicator.links.has_mail()) continue;
    const Lock lock = lock_machine();
    if (communicator.under_way.empty()) continue;
    const auto [queue, position] = communicator.under_way.front();
    queue->advance(position);
  }
}

void dispose(ncclComm_t handle) {
  handle->stops = true;
  handle->pump.join();
  cudaFree(handle->state->buffers);
  delete handle;
}

}  // namespace

ncclResult_t submit(Operation operation) {
  open_group.push_back(std::move(operation));
  return group_depth > 0 ? ncclSuccess : end_group();
}

}  // namespace emulation

using namespace emulation;

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

ncclResult_t ncclGetVersion(int* version) {
  const char* set = std::getenv("EMULATED_NCCL");
  *version = set ? std::stoi(set) : NCCL_VERSION_CODE;
  return ncclSuccess;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::random_device random;
  *id = {};
  ("tessera-nccl-" + std::to_string(random()) + "-" + std::to_string(random()))
      .copy(id->internal, sizeof id->internal - 1);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* handle, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t* config) {
  if (config->magic != 0xcafebeef || rank < 0 || rank >= size) return ncclInvalidArgument;
  if (config->blocking == 0)
    violation("NCCL: a non-blocking communicator starts a thread for every call");
  if (!is_set("NCCL_RUNTIME_CONNECT", "0"))
    violation("NCCL: connecting at first use, which is not emulated");
  if (group_depth > 0) violation("NCCL: a start inside a group, which is not emulated");
  const auto state = std::make_shared<Communicator>(id.internal, rank, size);
  while (!state->links.connect()) sleep_briefly();
  if (state->links.shares_a_gpu()) return ncclInvalidUsage;
  if (cudaMalloc(&state->buffers, 1 << 20) != cudaSuccess) return ncclUnhandledCudaError;
  state->stage = Stage::ready;
  ++controls.nccl_communicators;
  *handle = new ncclComm{state};
  (*handle)->pump = std::thread(pump, std::ref(**handle));
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t* state) {
  *state = controls.network_is_down ? ncclSystemError : ncclSuccess;
  if (handle->state->links.is_broken()) *state = ncclRemoteError;
  return ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t handle) {
  Lock lock = lock_machine();
  Communicator& communicator = *handle->state;
  if (communicator.stage != Stage::ready || !communicator.under_way.empty())
    violation("NCCL: finalized while it is busy");
  communicator.stage = Stage::finalized;
  lock.unlock();
  for (int peer = 0; peer < communicator.size; ++peer)
    communicator.links.send(peer, Links::Channel::goodbye, {});
  while (!all_said_goodbye(communicator)) sleep_briefly();
  return ncclSuccess;
}

ncclResult_t ncclCommDestroy(ncclComm_t handle) {
  if (handle->state->stage != Stage::finalized) violation("NCCL: destroyed before it is finalized");
  dispose(handle);
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t handle) {
  {
    const Lock lock = lock_machine();
    handle->state->stage = Stage::aborted;
    handle->state->under_way.clear();
  }
  // Tests look for this line, since the process is about to end.
  std::fputs("emulated NCCL: a communicator is aborted\n", stderr);
  dispose(handle);
  return ncclSuccess;
}

ncclResult_t ncclGroupStart() {
  ++group_depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (group_depth == 0) return ncclInvalidUsage;
  controls.nccl_calls_block.wait(true);
  return --group_depth > 0 ? ncclSuccess : end_group();
}

const char* ncclGetErrorString(ncclResult_t result) {
  if (result == ncclRemoteError) return "a peer has gone";
  return result == ncclSystemError ? "the network is down" : "an emulated error";
}

const char* ncclGetLastError(ncclComm_t /*handle*/) { return ""; }

// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
