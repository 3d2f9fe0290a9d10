#pragma once

// A flight record, in memory and on disk alike: a header, then three tables at the offsets that it
// gives. All numbers are little-endian. Changing any of it needs a new version.
// Version 1 has no `Header::progress` and no `Entry::awaited`.

#include <array>
#include <bit>
#include <cstdint>
#include <string_view>

namespace tessera::detail::flight {

static_assert(std::endian::native == std::endian::little);

constexpr std::array<char, 8> kMagic = {'T', 'S', 'R', 'F', 'L', 'I', 'T', 'E'};
constexpr uint32_t kVersion = 2;
constexpr std::string_view kExtension = ".flight";

/// How a rank's record stops.
enum class Ending : uint8_t {
  /// It goes on, or the process was killed without warning.
  none,
  returned,
  /// By an error of its own, or one that it was the first to see.
  failed,
  timed_out,
  /// Because another rank had failed.
  stopped,
  signalled,
  /// The program called `exit`.
  exited,
};

struct Table {
  uint32_t offset;
  uint32_t count;
};

/// What a supervisor needs to know of a program that takes stop requests.
struct Progress {
  /// The steps that are done, or -1 before the program has come to its first.
  int64_t steps = -1;
  /// How many entries there were when the last of them ended.
  uint64_t entries_before = 0;
  uint16_t takes_stop_requests = 0;
  uint16_t has_agreed_to_stop = 0;
  /// The last signal to end that a handler has let the rank outlive, or 0.
  uint32_t outlived_signal = 0;
};

/// Times are nanoseconds since 1970, by the host's clock.
struct Header {
  std::array<char, 8> magic;
  uint32_t version;
  int32_t rank;
  int32_t world_size;
  int32_t process;
  /// The same on all ranks of a job.
  uint64_t job;
  int64_t began;
  int64_t ended;
  /// Entries with lower numbers have been reset.
  uint64_t first_number;
  Table queues;
  Table runs;
  Table entries;
  Ending ending;
  uint8_t signal;
  std::array<char, 46> host;
  std::array<char, 896> cause;
  Progress progress;
};

/// The ranks first, first + step, ...
struct RankRun {
  int32_t first;
  int32_t step;
  int32_t count;
};

/// A group's collectives, or its messages in one direction between two members.
struct Queue {
  uint64_t id;
  /// How many this rank has started. It outlasts the entries.
  uint64_t started;
  /// The group's ranks, in the table of runs.
  uint32_t first_run;
  uint32_t run_count;
  /// World ranks for messages, and else -1.
  int32_t sender;
  int32_t receiver;
};

struct Entry {
  /// Four times the entry's number, which counts from 1, plus its state. Zero while it is written.
  uint64_t stamp;
  uint64_t queue;
  uint64_t sequence;
  int64_t began;
  int64_t ended;
  int64_t received_bytes;
  uint64_t digest;
  std::array<int64_t, 4> extents;
  std::array<char, 24> serves;
  int32_t root;
  /// The values of CollectiveKind, DType and ReduceOp.
  uint8_t kind;
  uint8_t dtype;
  uint8_t op;
  uint8_t ndim;
  /// When the rank began to wait for it, or 0 if it has not had to.
  int64_t awaited;
};

static_assert(sizeof(Header) == 1048 && sizeof(RankRun) == 12 && sizeof(Queue) == 32 &&
              sizeof(Entry) == 128);

}  // namespace tessera::detail::flight
