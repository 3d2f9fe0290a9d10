// tessera-faults FAULT RANK: a program in which that rank goes wrong in that way. It says so if it
// is ever handed a wrong result. See fault_matrix.py.

#include <chrono>
#include <cmath>
#include <csignal>
#include <cstdio>
#include <thread>

#include "tessera/tessera.h"

using namespace tessera;
using namespace std::chrono_literals;

namespace {

constexpr int64_t kCount = 100000;

/// The results of a step are its own, so one that is paired with another step shows.
void expect(Work work, double value) {
  for (const double element : work.wait().to_vector<double>()) {
    if (element == value) continue;
    std::fputs("WRONG DATA\n", stderr);
    return;
  }
}

void stay() { std::this_thread::sleep_for(1h); }

int overflow_stack(int depth) {
  volatile char frame[4096];
  frame[0] = 1;
  return depth < 0 ? 0 : overflow_stack(depth + 1) + frame[0];
}

void act_alone(std::string_view fault) {
  if (fault == "throws" || fault == "others-compute") throw Error("planted failure");
  if (fault == "stuck" || fault == "chain") stay();
  if (fault == "stuck-in-printing") {
    flockfile(stdout);
    stay();
  }
  if (fault == "slow") std::this_thread::sleep_for(2s);
  if (fault == "exits") std::exit(0);
  if (fault == "sigkill") std::raise(SIGKILL);
  if (fault == "sigkill-awaited") {
    std::this_thread::sleep_for(1s);
    std::raise(SIGKILL);
  }
  if (fault == "sigstop") std::raise(SIGSTOP);
  if (fault == "sigterm") std::raise(SIGTERM);
  if (fault == "sigsegv") std::raise(SIGSEGV);
  if (fault == "overflow") overflow_stack(0);
}

void go_wrong_in_groups(World& world, std::string_view fault, int culprit) {
  const int other = (culprit + 1) % world.size();
  const Tensor x = Tensor::full({kCount}, 1);
  if (world.rank() != culprit && world.rank() != other) return;
  const Communicator pair = world.group({other, culprit});
  if (fault == "chain" || fault == "returns-from-pair") expect(pair.all_reduce(x), 2);
  if (fault == "returns-from-receive") expect(pair.receive({3}, DType::float32, 1), 1);
  if (fault == "stray-message" && pair.rank() == 1) pair.send(x.narrow(0, 0, 7), 0).wait();
  if (fault == "group-order") {
    const Communicator reversed = world.group({culprit, other});
    expect((pair.rank() == 0 ? pair : reversed).all_reduce(x), 2);
    expect((pair.rank() == 0 ? reversed : pair).all_reduce(x), 2);
  }
}

void go_wrong_in_tensors(World& world, std::string_view fault, bool is_culprit) {
  const DeviceMesh mesh(world, {-1});
  const DTensor x = ones({8, 8}, mesh, {Shard(0)});
  if (fault == "layout") x.redistribute({is_culprit ? Shard(1, Split::zigzag()) : Shard(1)});
  if (fault == "drift") from_local(Tensor::full({3}, is_culprit ? 2 : 1), mesh, {Replicate()});
  if (fault == "nan-in-op") {
    relu(from_local(Tensor::full({3}, is_culprit ? NAN : 1), mesh, {Partial()}));
  }
}

/// No fault, under a deadline of 3 s: the rank computes for longer between two polls, but not
/// waits.
void poll_seldom(World& world, int poller) {
  const int other = (poller + 1) % world.size();
  const Communicator group = world.communicator();
  Work reply = world.rank() == poller ? group.receive({}, DType::float32, other) : Work();
  reply.done();
  // Short waits keep all ranks within their deadlines meanwhile.
  for (int i = 0; i < 8; ++i) {
    if (world.rank() == other) std::this_thread::sleep_for(500ms);
    group.barrier().wait();
  }
  reply.done();
  group.barrier().wait();
  if (world.rank() == other) group.send(Tensor::full({}, 1), poller).wait();
  if (world.rank() == poller) expect(reply, 1);
}

void go_wrong(World& world, std::string_view fault, int culprit) {
  const Communicator group = world.communicator();
  const int size = world.size();
  const Tensor x = Tensor::full({kCount}, 1);
  const std::string_view own = world.rank() == culprit ? fault : "";
  expect(group.all_reduce(Tensor::full({}, 3)), 3 * size);
  while (fault == "endless") expect(group.all_reduce(x), size);

  if (fault == "polls-seldom") return poll_seldom(world, culprit);

  act_alone(own);
  if (fault == "all-throw") throw Error("planted failure");
  if (fault == "others-compute") stay();
  if (own.starts_with("returns")) return;
  go_wrong_in_groups(world, fault, culprit);
  if (fault.starts_with("returns-from")) return;
  go_wrong_in_tensors(world, fault, world.rank() == culprit);

  if (own == "collective") expect(group.broadcast(x, 0), 1);
  if (own == "count") expect(group.all_reduce(x.narrow(0, 0, 7)), size);
  if (own == "count-zero") expect(group.all_reduce(x.narrow(0, 0, 0)), size);
  if (own == "dtype") expect(group.all_reduce(x.to(DType::int32)), size);
  if (own == "op") expect(group.all_reduce(x, ReduceOp::max), 1);
  if (own == "nan") expect(group.all_reduce(Tensor::full({kCount}, NAN)), size);
  if (own == "nan-caught") {
    try {
      expect(group.all_reduce(Tensor::full({kCount}, NAN)), size);
    } catch (const Error&) {
      // The others would take this for the one that was refused.
      expect(group.all_reduce(Tensor::full({kCount}, 2)), 2 * size);
    }
  }
  if (own == "order") expect(group.all_reduce(Tensor::full({5}, 7)), 7 * size);
  if (own != "skips") {
    Work work = group.all_reduce(x);
    while (fault == "stuck" && world.rank() % 2 == 1 && !work.done()) {
      std::this_thread::sleep_for(1ms);
    }
    expect(work, size);
  }
  expect(group.all_reduce(Tensor::full({5}, 7)), 7 * size);
  expect(group.broadcast(Tensor::full({kCount}, world.rank()), own == "root" ? 1 : 0),
         own == "root" ? 1 : 0);
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  const std::string_view fault = argv[1];
  const int culprit = std::stoi(argv[2]);
  const auto launcher = find_launcher();
  if (launcher && launcher->rank == culprit) {
    if (fault == "bad-setting") setenv("TESSERA_TIMEOUT", "soon", 1);
    if (fault == "never-launches") stay();
  }
  const Schedule schedule = fault == "others-compute" ? Schedule::parallel : Schedule::sequential;
  return launch(argc, argv, [&](World& world) { go_wrong(world, fault, culprit); },
                {.simulation = {schedule}});
}
