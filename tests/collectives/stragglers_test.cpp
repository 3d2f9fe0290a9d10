#include "tessera/collectives/stragglers.h"

#include <cstring>

#include "tessera/collectives/flight/log.h"

#include "tests/support/files.h"
#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

using detail::CollectiveKind;
namespace flight = detail::flight;

/// In seconds. A rank that never had to wait has no `awaited`.
struct Times {
  int began;
  int awaited;
  int ended;
};

/// Writes the record of one of three ranks, on a host whose clock is ahead by `lead` seconds.
void write_times(const TemporaryFolder& folder, int rank, const std::vector<Times>& all,
                 CollectiveKind kind = CollectiveKind::all_reduce, int lead = 0) {
  detail::FlightLog log(1, rank, 3);
  const int slot = log.add_group(5, {0, 1, 2});
  for (size_t i = 0; i < all.size(); ++i) {
    log.add(slot, 5, i, {kind, DType::float32, {3}}, 0).advance(FlightEntry::State::done);
  }
  std::string image = log.image();
  flight::Header header{};
  std::memcpy(&header, image.data(), sizeof header);
  header.host = {lead == 0 ? 'a' : 'b'};
  std::memcpy(image.data(), &header, sizeof header);
  const auto clock = [lead](int seconds) {
    return seconds == 0 ? 0 : (seconds + lead) * int64_t{1'000'000'000};
  };
  for (size_t i = 0; i < all.size(); ++i) {
    flight::Entry entry{};
    char* stored = &image[header.entries.offset + i * sizeof entry];
    std::memcpy(&entry, stored, sizeof entry);
    const Times& times = all[entry.sequence];
    entry.began = clock(times.began);
    entry.awaited = clock(times.awaited);
    entry.ended = clock(times.ended);
    std::memcpy(stored, &entry, sizeof entry);
  }
  write_file(folder / detail::flight_file_name(rank), image);
}

TEST_CASE("a wait is laid to the last rank that came, whatever its host's clock says") {
  for (const int lead : {0, 1000}) {
    const TemporaryFolder folder;
    // Rank 2 is late, then rank 0, and then rank 2 while the others compute.
    write_times(folder, 0, {{1, 1, 10}, {14, 14, 15}, {20, 29, 31}});
    write_times(folder, 1, {{4, 4, 10}, {11, 11, 15}, {20, 0, 31}}, CollectiveKind::all_reduce,
                lead);
    write_times(folder, 2, {{9, 9, 10}, {12, 12, 15}, {30, 30, 31}});
    const StragglerReport report = find_stragglers(folder.path());
    CHECK(report.collectives == 3);
    CHECK(report.seconds == 30);
    REQUIRE(report.stragglers.size() == 2);
    const StragglerReport::Straggler& worst = report.stragglers[0];
    CHECK(worst.rank == 2);
    CHECK(worst.times == 2);
    CHECK(worst.seconds == 8 + 1);
    CHECK(worst.longest_seconds == 8);
    CHECK(worst.own_waiting_seconds == 2);
    CHECK(worst.waiting_ranks == std::vector{0, 1});
    CHECK(worst.longest_at.find("collective 1 of") != std::string::npos);
    CHECK(report.stragglers[1].rank == 0);
    CHECK(report.stragglers[1].seconds == 3);
    CHECK(to_string(report).starts_with("Rank 2 was waited for longest: 9.000 s in 3 collectives"));
  }
}

TEST_CASE("a rank is not waited for by those that were done before it came") {
  const TemporaryFolder folder;
  write_times(folder, 0, {{3, 3, 4}}, CollectiveKind::broadcast);
  write_times(folder, 1, {{1, 1, 4}}, CollectiveKind::broadcast);
  write_times(folder, 2, {{50, 50, 51}}, CollectiveKind::broadcast);
  const StragglerReport report = find_stragglers(folder.path());
  REQUIRE(report.stragglers.size() == 1);
  CHECK(report.stragglers[0].rank == 0);
  CHECK(report.stragglers[0].seconds == 2);
}

TEST_CASE("stragglers are found in records that are missing, uneven or of version 1") {
  const TemporaryFolder folder;
  CHECK_ERROR(find_stragglers(folder.path()), "holds no *.flight");
  write_times(folder, 0, {{1, 1, 3}, {4, 4, 9}});
  CHECK(to_string(find_stragglers(folder.path())).starts_with("No rank waited"));
  write_times(folder, 1, {{2, 2, 3}});
  const StragglerReport report = find_stragglers(folder.path());
  CHECK(report.collectives == 1);
  CHECK(report.stragglers.at(0).rank == 1);
  CHECK(report.notes == std::vector<std::string>{"rank 2 left no record"});
  CHECK(find_stragglers(source_path("tests/collectives/data/version-1")).stragglers.size() == 1);
}

TEST_CASE("a rank that comes only after another has begun to wait is found in a real record") {
  const TemporaryFolder folder;
  simulate(2, [&](World& world) {
    // In the simulator's order, rank 0 runs until it must wait.
    world.communicator().barrier().wait();
    world.flight_recorder().dump(folder.path());
  });
  const StragglerReport report = find_stragglers(folder.path());
  REQUIRE(report.stragglers.size() == 1);
  CHECK(report.stragglers[0].rank == 1);
}

}  // namespace
}  // namespace tessera::testing
