#pragma once

#include <nccl.h>

#include "tests/cuda/emulation/machine.h"
#include "tests/cuda/emulation/nccl_links.h"

namespace emulation {

/// All of it but the links is under the machine's lock.
struct Communicator {
  enum class Stage : uint8_t { starting, ready, finalized, aborted };

  Communicator(const std::string& name, int own, int members)
      : rank(own), size(members), links(name, own, members, gpu) {}

  int rank;
  int size;
  int gpu = current_gpu();
  Links links;
  Stage stage = Stage::starting;
  /// NCCL takes memory of the GPU for itself.
  void* buffers = nullptr;
  /// Where its unfinished groups end on their streams.
  std::deque<std::pair<std::shared_ptr<Queue>, uint64_t>> under_way;
};

/// One call, as packets to write when the stream gets there and packets to wait for.
struct Operation {
  struct Outgoing {
    int peer;
    const void* from;
    size_t bytes;
  };

  std::shared_ptr<Communicator> communicator;
  cudaStream_t stream;
  std::string call;
  Links::Channel writes;
  std::vector<Outgoing> outgoing;
  Links::Channel reads;
  std::vector<int> sources;
  /// Gets the sources' payloads, in order.
  std::function<void(const std::vector<std::string>&)> finish;
  std::vector<std::string> arrived = {};
};

/// Adds it to the open group, or makes it a group of its own.
ncclResult_t submit(Operation operation);

}  // namespace emulation

// NOLINTNEXTLINE(readability-identifier-naming): NCCL's header names it.
struct ncclComm {
  std::shared_ptr<emulation::Communicator> state;
  std::atomic<bool> stops = false;
  /// A real GPU runs by itself. This thread lets it, once a peer is waiting.
  std::thread pump;
};
