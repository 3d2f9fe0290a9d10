// tessera-cuda-scenes-emulated SCENE: what needs a process or a job of its own. scenes.sh judges
// it.

#include <algorithm>
#include <cmath>
#include <csignal>
#include <cstdio>
#include <thread>

#include <cuda_runtime_api.h>

#include "tessera/tessera.h"

#include "tests/cuda/emulation/emulation.h"

namespace {

using namespace tessera;

Tensor ones_on_gpu(int64_t count, DType dtype = DType::float32) {
  return Tensor::full({count}, 1, dtype, Device::cuda);
}

/// Until NCCL's watcher has seen the end of a collective, it would blame that one for a fault.
void let_watcher_catch_up(const World& world) {
  const auto is_done = [](const FlightEntry& entry) {
    return entry.state == FlightEntry::State::done;
  };
  while (!std::ranges::all_of(world.flight_recorder().entries(), is_done)) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void play(const std::string& scene, World& world) {
  if (scene == "choice" || scene == "chosen") {
    std::printf("GPU %d\n", cuda::current_device());
    return;
  }
  if (scene == "wrong-tensor-cores") {
    emulation::controls.tensor_cores_are_wrong = true;
    const DeviceMesh mesh(world, {1}, {.device = Device::cuda});
    const DTensor x = ones({1, 1, 16, 16}, mesh, {}, {.dtype = DType::bfloat16});
    std::printf("the result is %g\n", amin(attention(x, x, x)).item<double>());
    return;
  }
  if (scene == "crowded") {
    // The cache holds all but less than NCCL takes.
    ones_on_gpu(1 << 20);
    emulation::controls.memory_of_a_gpu = 9 << 19;
  }
  if (scene == "first-gpu") cuda::set_device(0);
  const Communicator all = world.communicator();
  const bool odd = world.rank() == 1;
  all.all_reduce(ones_on_gpu(4)).wait().to_vector<double>();
  let_watcher_catch_up(world);
  Tensor result;
  if (scene == "absent" || scene == "locked" || scene == "stopped") {
    // So that the first collective is over for all before one of them stops.
    all.barrier().wait();
    if (odd && scene == "stopped") std::raise(SIGSTOP);
    emulation::controls.driver_is_locked = scene == "locked" && !odd;
    if (odd) std::this_thread::sleep_for(std::chrono::minutes(1));
    result = all.all_reduce(ones_on_gpu(7)).wait();
  } else if (scene == "network") {
    emulation::controls.network_is_down = odd;
    result = all.all_reduce(ones_on_gpu(7)).wait();
  } else if (scene == "network-then-wait" || scene == "absent-then-wait") {
    // NCCL fails while the rank waits for something else, whose deadline comes later.
    if (odd) std::this_thread::sleep_for(std::chrono::minutes(1));
    auto sum = all.all_reduce(ones_on_gpu(7));
    emulation::controls.network_is_down = scene == "network-then-wait";
    if (scene == "absent-then-wait") std::this_thread::sleep_for(std::chrono::seconds(2));
    all.barrier().wait();
    result = sum.wait();
  } else if (scene == "memory") {
    // The result fits, but not the members' terms.
    const Tensor large = ones_on_gpu(1 << 20);
    if (odd) emulation::controls.memory_of_a_gpu = 10 << 20;
    try {
      result = all.all_reduce(large, ReduceOp::max).wait();
    } catch (const Error&) {
      result = large;
    }
  } else if (scene == "nan") {
    const CheckMode checks({.finite = true});
    try {
      result =
          all.all_reduce(Tensor::full({7}, odd ? NAN : 1, DType::float32, Device::cuda)).wait();
    } catch (const Error&) {
      result = all.all_reduce(ones_on_gpu(7)).wait();
    }
  } else if (scene == "dtype") {
    result = all.all_reduce(ones_on_gpu(7, odd ? DType::int32 : DType::float32)).wait();
  } else if (scene == "rows") {
    result = all.all_to_all(ones_on_gpu(4), {2, 2}, {odd ? 3 : 2, 2}).wait();
  } else if (scene == "message") {
    odd ? all.receive({3000}, DType::float32, 0, Device::cuda).wait()
        : all.send(ones_on_gpu(4000), 1).wait();
    result = all.all_reduce(ones_on_gpu(7)).wait();
  } else if (scene == "unanswered") {
    if (odd) std::this_thread::sleep_for(std::chrono::minutes(1));
    result = all.receive({3000}, DType::float32, 1, Device::cuda).wait();
  } else if (scene == "early-receive") {
    // It outlasts the deadline, and on a full GPU the other direction starts meanwhile.
    const auto receive = [&] {
      return all.receive({3000}, DType::float32, odd ? 0 : 1, Device::cuda);
    };
    const Tensor token = ones_on_gpu(3000);
    odd ? all.send(token, 0).wait() : receive().wait();
    Work answer = odd ? Work() : receive();
    emulation::controls.memory_of_a_gpu = 1 << 30;
    ones_on_gpu(1 << 20);
    for (int round = 0; round < 30; ++round) {
      std::this_thread::sleep_for(std::chrono::milliseconds(100));
      all.barrier().wait();
    }
    odd ? all.send(receive().wait(), 0).wait() : all.send(token, 1).wait();
    result = odd ? token : answer.wait();
  } else if (scene == "stuck-in-call") {
    emulation::controls.nccl_calls_block = true;
    result = all.all_reduce(ones_on_gpu(7)).wait();
  } else if (scene == "sums" || scene == "crowded" || scene == "first-gpu") {
    const int64_t before = memory_stats(Device::cuda).allocations;
    result = all.all_reduce(ones_on_gpu(7)).wait();
    std::printf("%d buffers\n", static_cast<int>(memory_stats(Device::cuda).allocations - before));
  } else {
    throw Error("there is no scene " + scene);
  }
  std::printf("the result is %g\n", result.to_vector<double>()[0]);
}

}  // namespace

int main(int argc, char** argv) {
  const std::string scene = argc > 1 ? argv[1] : "";
  if (scene == "chosen") cudaSetDevice(5);
  return launch(argc, argv, [&](World& world) { play(scene, world); });
}
