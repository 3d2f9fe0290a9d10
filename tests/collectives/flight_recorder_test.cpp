#include <atomic>
#include <csignal>
#include <thread>

#include "tessera/collectives/flight/log.h"
#include "tessera/tessera.h"

#include "tests/support/dice.h"
#include "tests/support/files.h"
#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

using detail::flight::Ending;
using State = FlightEntry::State;

std::string first_line(const std::string& text) { return text.substr(0, text.find('\n')); }

/// Three ranks, of which the last has not come to their second collective when they dump.
void dump_absent_rank(const TemporaryFolder& folder) {
  simulate(3, [&](World& world) {
    const Communicator group = world.communicator();
    group.barrier().wait();
    Work work = world.rank() == 2 ? Work() : group.all_reduce(iota({3}));
    world.flight_recorder().dump(folder.path());
    world.group({2, 1, 0}).barrier().wait();
    if (world.rank() == 2) group.all_reduce(iota({3})).wait();
  });
}

/// Writes the record of one of four ranks, which ends before their first barrier or in it.
void write_record(const TemporaryFolder& folder, int rank, bool waits, Ending ending,
                  int signal = 0) {
  detail::FlightLog log(1, rank, 4);
  if (waits) {
    log.add(log.add_group(5, {0, 1, 2, 3}), 5, 0,
            {detail::CollectiveKind::barrier, DType::uint8, {}}, 0)
        .advance(State::awaited);
  }
  log.end(ending, ending == Ending::timed_out ? "it gave up in a barrier" : "", signal);
  REQUIRE(log.write_to((folder / detail::flight_file_name(rank)).c_str()));
}

const std::filesystem::path kVersion1 = source_path("tests/collectives/data/version-1");

RANKS_TEST(
    "the flight recorder holds each collective's group, number, sizes, op, state and times") {
  on_ranks({3}, [](World& world) {
    if (world.rank() == 1) return;
    const FlightRecorder recorder = world.flight_recorder();
    const Communicator pair = world.group({2, 0});
    pair.barrier().wait();
    const int64_t before = recorder.entries().back().sequence;
    recorder.reset();
    CHECK(recorder.entries().empty());
    const auto start = std::chrono::system_clock::now();
    pair.reduce(iota({2, 5}, DType::int32), 1, ReduceOp::max).wait();
    (pair.rank() == 0 ? pair.send(iota({7}), 1) : pair.receive({7}, DType::float32, 0)).wait();

    const std::vector<FlightEntry> entries = recorder.entries();
    REQUIRE(entries.size() == 2);
    const FlightEntry& reduce = entries[0];
    CHECK(reduce.name == "reduce");
    CHECK(reduce.ranks == std::vector{2, 0});
    CHECK(reduce.sequence == before + 1);
    CHECK(reduce.dtype == DType::int32);
    CHECK(reduce.shape == Shape{2, 5});
    CHECK((reduce.op == ReduceOp::max && reduce.root == 1 && !reduce.peer));
    CHECK(reduce.received_bytes == (pair.rank() == 1 ? 40 : 0));
    CHECK(reduce.state == State::done);
    CHECK((start <= reduce.started_at && reduce.started_at <= reduce.done_at.value()));
    CHECK(entries[1].name == (pair.rank() == 0 ? "send" : "receive"));
    CHECK((entries[1].peer == 2 - world.rank() && !entries[1].op));
  });
}

TEST_CASE("an entry names the op that its collective serves") {
  simulate(2, [](World& world) {
    relu(sum(ones({4}, DeviceMesh(world, {2}), {Shard(0)})));
    CHECK(world.flight_recorder().entries().back().serves == "relu");
  });
}

TEST_CASE("the ring keeps the latest entries, and a late one does not mark its successor") {
  simulate(2, [](World& world) {
    const Communicator group = world.communicator();
    Work early = world.rank() == 0 ? group.receive({}, DType::float32, 1) : Work();
    for (int i = 1; i < FlightRecorder::kCapacity; ++i) group.barrier().wait();
    if (world.rank() == 1) {
      group.receive({}, DType::float32, 0).wait();
      group.send(iota({}), 0).wait();
      group.receive({}, DType::float32, 0).wait();
      group.barrier().wait();
      return;
    }
    const Work in_its_place = group.barrier();
    group.send(iota({}), 1).wait();
    early.wait();
    const std::vector<FlightEntry> entries = world.flight_recorder().entries();
    REQUIRE(entries.size() == FlightRecorder::kCapacity);
    CHECK(entries.front().sequence == 2);
    CHECK(entries[entries.size() - 2].state == State::started);
    group.send(iota({}), 1).wait();
  });
}

TEST_CASE("another thread reads the record while its rank is blocked") {
  std::atomic<bool> seen = false;
  const auto program = [&](World& world) {
    std::jthread reader;
    if (world.rank() == 0) {
      reader = std::jthread([&seen, recorder = world.flight_recorder()] {
        while (recorder.entries().empty() || recorder.entries()[0].state != State::awaited) {
          std::this_thread::yield();
        }
        seen = true;
        seen.notify_all();
      });
    } else {
      seen.wait(false);
    }
    world.communicator().barrier().wait();
  };
  simulate(2, program, {Schedule::parallel});
  CHECK(seen);
}

TEST_CASE("groups beyond what the record can name go unnamed, and still work") {
  simulate(7, [](World& world) {
    std::vector<int> ranks = {0, 1, 2, 3, 4, 5, 6};
    for (int i = 0; i < 1500; ++i) {
      world.group(ranks).barrier().wait();
      std::next_permutation(ranks.begin(), ranks.end());
    }
    const std::vector<FlightEntry> entries = world.flight_recorder().entries();
    CHECK(entries[1].ranks == std::vector{0, 1, 2, 3, 4, 6, 5});
    CHECK(entries.back().ranks.empty());
  });
}

TEST_CASE("dumps of a running job show who is absent") {
  const TemporaryFolder folder;
  dump_absent_rank(folder);
  const std::string report = diagnose(folder.path(), {.entries = 5});
  CHECK(first_line(report).starts_with(
      "rank 2 never arrived at all_reduce(float32[3], sum) (collective 2 of the group [0, 1, 2])"));
  CHECK(report.find("took") != std::string::npos);
}

TEST_CASE("threads that dump at once all succeed, and a reader sees whole records") {
  const TemporaryFolder folder;
  std::atomic<int> failures = 0;
  simulate(1, [&](World& world) {
    for (int i = 0; i < 20; ++i) world.communicator().barrier().wait();
    const auto dump_and_read = [&, recorder = world.flight_recorder()] {
      for (int i = 0; i < 200; ++i) {
        try {
          recorder.dump(folder.path());
          if (diagnose(folder.path()).find("cut short") != std::string::npos) ++failures;
        } catch (const Error&) {
          ++failures;
        }
      }
    };
    const std::jthread other(dump_and_read);
    dump_and_read();
  });
  CHECK(failures == 0);
  CHECK(std::distance(std::filesystem::directory_iterator(folder.path()), {}) == 1);
}

TEST_CASE("a hanging job that is interrupted or terminated is laid to the absent rank") {
  for (const int signal : {SIGINT, SIGTERM}) {
    const TemporaryFolder folder;
    for (int rank = 0; rank < 4; ++rank)
      write_record(folder, rank, rank != 2, Ending::signalled, signal);
    CHECK(diagnose(folder.path()).starts_with("rank 2 never arrived at barrier"));
  }
}

TEST_CASE("a crash that all ranks of a process record is laid to none of them") {
  const TemporaryFolder folder;
  for (int rank = 0; rank < 4; ++rank)
    write_record(folder, rank, false, Ending::signalled, SIGSEGV);
  CHECK(first_line(diagnose(folder.path())) ==
        "the process of ranks [0, 1, 2, 3] was ended by SIGSEGV.");
}

TEST_CASE("a rank whose record is missing or cut short is not said to be absent") {
  const TemporaryFolder folder;
  const auto cause = [&] { return first_line(diagnose(folder.path())); };
  const auto cut = [&](int rank) {
    std::filesystem::resize_file(folder / detail::flight_file_name(rank),
                                 sizeof(detail::flight::Header));
  };
  write_record(folder, 0, true, Ending::timed_out);
  write_record(folder, 1, true, Ending::stopped);
  cut(1);
  write_record(folder, 2, false, Ending::stopped);
  CHECK(cause().starts_with("rank 2 never arrived"));
  CHECK(cause().ends_with("; rank 3 left no record."));
  write_record(folder, 2, true, Ending::stopped);
  write_record(folder, 3, true, Ending::stopped);
  CHECK(cause().starts_with("rank 1 left too little of a record"));
  for (const int rank : {0, 2, 3}) cut(rank);
  CHECK(cause() == "it gave up in a barrier.");
}

TEST_CASE("records of version 1 keep opening") {
  CHECK(first_line(diagnose(kVersion1)) ==
        "rank 2 diverged at collective 2 of the group [0, 1, 2, 3]: it came to "
        "all_reduce(int32[100000], sum), and ranks [0, 1, 3] to all_reduce(float32[100000], sum).");
}

TEST_CASE("records of version 2 keep opening, and name a killed rank whose peers took SIGTERM") {
  const std::string report = diagnose(source_path("tests/collectives/data/version-2"));
  CHECK(report.starts_with("rank 1 left no record, as after a SIGKILL"));
  CHECK(report.find("and got SIGTERM") != std::string::npos);
}

TEST_CASE("records that are missing, cut short or damaged are read as far as they go") {
  const TemporaryFolder folder;
  std::filesystem::copy(kVersion1, folder.path());
  std::filesystem::remove(folder / "rank-3.flight");
  const std::string whole = read_file(folder / "rank-0.flight");
  for (size_t length = 0; length < whole.size(); length += 7) {
    write_file(folder / "rank-0.flight", whole.substr(0, length));
    const std::string report = diagnose(folder.path());
    CHECK(first_line(report).find("rank 2") != std::string::npos);
    CHECK(report.find(length < 82 ? "too few" : "cut short") != std::string::npos);
  }
  Dice dice(1);
  for (int trial = 0; trial < 300; ++trial) {
    std::string damaged = whole;
    // The first bytes say which job and world it is of, and the cause is mere text.
    for (int i = 0; i < 8; ++i) {
      const int64_t at =
          dice.below(2) == 0 ? 40 + dice.below(42) : 1024 + dice.below(std::ssize(whole) - 1024);
      damaged[at] = static_cast<char>(dice.below(256));
    }
    write_file(folder / "rank-0.flight", damaged);
    CHECK(diagnose(folder.path(), {.entries = 3}).find("rank 2") != std::string::npos);
  }
}

TEST_CASE("only the newest job in a folder is read") {
  const TemporaryFolder folder;
  std::filesystem::copy(kVersion1, folder.path());
  dump_absent_rank(folder);
  const std::string report = diagnose(folder.path());
  CHECK(report.starts_with("rank 2 never arrived"));
  CHECK(report.find("rank-3.flight is of an earlier job") != std::string::npos);
}

TEST_CASE("bad folders and files are refused by name") {
  const TemporaryFolder folder;
  CHECK_ERROR(diagnose(folder / "absent"), "cannot list", "absent");
  CHECK_ERROR(diagnose(folder.path()), "holds no *.flight");
  write_file(folder / "rank-0.flight", std::string(2000, 'x'));
  CHECK_ERROR(diagnose(folder.path()), "rank-0.flight", "not a flight record");
  std::string newer = read_file(kVersion1 / "rank-0.flight");
  newer[8] = 3;
  write_file(folder / "rank-0.flight", newer);
  CHECK_ERROR(diagnose(folder.path()), "version 3", "newer");
  CHECK_ERROR(
      simulate(1, [&](World& world) { world.flight_recorder().dump(folder / "rank-0.flight"); }),
      "dump: cannot write");
}

}  // namespace
}  // namespace tessera::testing
