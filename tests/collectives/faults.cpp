// A program that goes wrong in the way that its argument names. See expect_fault.sh.

#include <chrono>
#include <csignal>
#include <string_view>
#include <thread>

#include "tessera/collectives/launch.h"

using namespace tessera;

namespace {

void go_wrong(World& world, std::string_view fault) {
  const Communicator group = world.communicator();
  const bool is_last = world.rank() == world.size() - 1;
  const Tensor x = Tensor::full({100000}, 1);
  group.barrier().wait();
  if (fault == "all-throw" || (fault == "last-throws" && is_last) ||
      (fault == "first-throws" && world.rank() == 0)) {
    throw Error("planted failure");
  }
  if (fault == "others-compute") {
    if (is_last) throw Error("planted failure");
    std::this_thread::sleep_for(std::chrono::hours(1));
  }
  if (fault == "early-return" && is_last) return;
  if (fault == "other-collective" && is_last) group.broadcast(x, 0).wait();
  if (fault == "other-count" && is_last) group.all_reduce(x.narrow(0, 0, 7)).wait();
  if (fault == "stray-message" && is_last) group.send(x.narrow(0, 0, 7), 0).wait();
  if (fault == "timeout" && is_last) std::this_thread::sleep_for(std::chrono::hours(1));
  if (fault == "first-is-frozen" && world.rank() == 0) std::raise(SIGSTOP);
  group.all_reduce(x).wait();
}

}  // namespace

int main(int argc, char** argv) {
  return launch(argc, argv, [&](World& world) { go_wrong(world, argc > 1 ? argv[1] : ""); });
}
