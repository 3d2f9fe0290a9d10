#include "tessera/collectives/flight/log.h"

#include <cerrno>
#include <charconv>
#include <climits>
#include <cstddef>
#include <cstdio>
#include <ctime>
#include <system_error>

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tessera/base/detail/format.h"

namespace tessera::detail {

using flight::Ending;
using flight::Entry;
using flight::Header;
using flight::Queue;
using flight::RankRun;

/// Pages that are never touched cost nothing.
struct FlightLog::Memory {
  Header header;
  std::array<Queue, 4096> queues;
  std::array<RankRun, 4096> runs;
  std::array<Entry, FlightRecorder::kCapacity> entries;

  Entry& entry(uint64_t number) { return entries[(number - 1) % entries.size()]; }
};

namespace {

template <class T>
T load(T& shared) {
  return std::atomic_ref(shared).load(std::memory_order_acquire);
}

template <class T>
void store(T& shared, std::type_identity_t<T> value) {
  std::atomic_ref(shared).store(value, std::memory_order_release);
}

/// Copies word by word, for data that another thread may be reading or writing.
template <class T>
void copy_words(T& from, T& to, size_t first = 0) {
  using Word [[gnu::may_alias]] = uint64_t;
  static_assert(sizeof(T) % sizeof(Word) == 0);
  auto* source = reinterpret_cast<Word*>(&from);
  auto* target = reinterpret_cast<Word*>(&to);
  for (size_t i = first; i < sizeof(T) / sizeof(Word); ++i) {
    __atomic_store_n(target + i, __atomic_load_n(source + i, __ATOMIC_ACQUIRE), __ATOMIC_RELEASE);
  }
}

int64_t now() {
  timespec time{};
  clock_gettime(CLOCK_REALTIME, &time);
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

/// A name beside `path` that no other writer has, or false if it is too long. It allocates nothing.
bool name_draft(std::string_view path, std::array<char, PATH_MAX>& draft) {
  constexpr size_t kLongestSuffix = 32;
  static std::atomic<uint32_t> drafts = 0;
  if (path.size() + kLongestSuffix > draft.size()) return false;
  char* end = draft.data() + path.copy(draft.data(), path.size());
  for (const uint32_t number : {static_cast<uint32_t>(getpid()), drafts++}) {
    *end++ = '.';
    end = std::to_chars(end, &draft.back(), number).ptr;
  }
  *end = '\0';
  return true;
}

void* map_memory(const std::string& path, size_t bytes) {
  constexpr int kAccess = PROT_READ | PROT_WRITE;
  void* memory = MAP_FAILED;
  int error = 0;
  if (path.empty()) {
    memory = mmap(nullptr, bytes, kAccess, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    error = errno;
  } else if (const int file = open(path.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
             file < 0) {
    error = errno;
  } else {
    // On a full disk, a write to a page without a block would be a SIGBUS.
    error = posix_fallocate(file, 0, static_cast<off_t>(bytes));
    if (error == 0) memory = mmap(nullptr, bytes, kAccess, MAP_SHARED, file, 0);
    if (error == 0) error = errno;
    close(file);
  }
  if (memory != MAP_FAILED) return memory;
  const std::string reason = std::generic_category().message(error);
  if (path.empty()) fail("out of memory: {} bytes for the flight recorder: {}", bytes, reason);
  fail("TESSERA_FLIGHT_DIR: cannot make {}: {}; name a folder that can be written", path, reason);
}

}  // namespace

FlightLog::FlightLog(uint64_t job, int rank, int world_size, const std::string& path)
    : memory_(static_cast<Memory*>(map_memory(path, sizeof(Memory)))), path_(path) {
  Header& header = memory_->header;
  header = {.magic = flight::kMagic,
            .version = flight::kVersion,
            .rank = rank,
            .world_size = world_size,
            .process = getpid(),
            .job = job,
            .began = now(),
            .queues = {offsetof(Memory, queues), 0},
            .runs = {offsetof(Memory, runs), 0},
            .entries = {offsetof(Memory, entries), FlightRecorder::kCapacity}};
  gethostname(header.host.data(), header.host.size() - 1);
}

FlightLog::~FlightLog() { munmap(memory_, sizeof(Memory)); }

void FlightLog::claim_pages() {
  for (Entry& entry : memory_->entries) store(entry.stamp, load(entry.stamp));
}

int FlightLog::rank() const { return memory_->header.rank; }

int FlightLog::add_queue(const Queue& queue) {
  uint32_t& count = memory_->header.queues.count;
  const uint32_t slot = load(count);
  if (slot == memory_->queues.size()) return -1;
  memory_->queues[slot] = queue;
  store(count, slot + 1);
  return static_cast<int>(slot);
}

int FlightLog::add_group(uint64_t id, const std::vector<int>& ranks) {
  const uint32_t first = load(memory_->header.runs.count);
  uint32_t end = first;
  for (size_t i = 0; i < ranks.size(); ++end) {
    if (end == memory_->runs.size()) return -1;
    RankRun run{ranks[i], i + 1 < ranks.size() ? ranks[i + 1] - ranks[i] : 0, 0};
    for (; i < ranks.size() && ranks[i] == run.first + run.count * run.step; ++i) ++run.count;
    memory_->runs[end] = run;
  }
  store(memory_->header.runs.count, end);
  return add_queue({id, 0, first, end - first, -1, -1});
}

int FlightLog::add_messages(uint64_t id, int group_slot, int sender, int receiver) {
  if (group_slot < 0) return -1;
  const Queue& group = memory_->queues[group_slot];
  return add_queue({id, 0, group.first_run, group.run_count, sender, receiver});
}

FlightMark FlightLog::add(int slot, uint64_t queue, uint64_t sequence,
                          const Description& description, int64_t received_bytes) {
  if (has_ended()) return {};
  const uint64_t number = count_.load(std::memory_order_relaxed) + 1;
  Entry made{.queue = queue,
             .sequence = sequence,
             .began = now(),
             .received_bytes = received_bytes,
             .digest = description.digest,
             .extents = description.extents,
             .serves = description.serves,
             .root = description.root,
             .kind = static_cast<uint8_t>(description.kind),
             .dtype = static_cast<uint8_t>(description.dtype),
             .op = static_cast<uint8_t>(description.op),
             .ndim = description.ndim};
  Entry& entry = memory_->entry(number);
  store(entry.stamp, 0);
  copy_words(made, entry, 1);
  store(entry.stamp, 4 * number);
  if (slot >= 0) store(memory_->queues[slot].started, sequence + 1);
  if (slot < 0) has_overflowed_ = true;
  count_.store(number, std::memory_order_release);
  return {this, number};
}

void FlightMark::advance(FlightEntry::State state) const {
  if (log == nullptr || log->has_ended()) return;
  Entry& entry = log->memory_->entry(number);
  const uint64_t wanted = 4 * number + static_cast<uint64_t>(state);
  // The ring may have come round, and another thread may be advancing it too.
  for (uint64_t seen = load(entry.stamp); seen / 4 == number && seen < wanted;) {
    store(state == FlightEntry::State::done ? entry.ended : entry.awaited, now());
    if (std::atomic_ref(entry.stamp).compare_exchange_weak(seen, wanted)) return;
  }
}

int64_t FlightLog::started(uint64_t queue) const {
  const uint32_t count = load(memory_->header.queues.count);
  for (Queue& known : std::span(memory_->queues).first(count)) {
    if (known.id == queue) return static_cast<int64_t>(load(known.started));
  }
  return has_overflowed_ ? -1 : 0;
}

void FlightLog::reset() { store(memory_->header.first_number, count_.load() + 1); }

void FlightLog::note_takes_stop_requests() {
  store(memory_->header.progress.takes_stop_requests, 1);
}

void FlightLog::note_agreed_stop() { store(memory_->header.progress.has_agreed_to_stop, 1); }

void FlightLog::note_steps_done(int64_t steps) {
  if (has_ended()) return;
  store(memory_->header.progress.entries_before, count_.load());
  store(memory_->header.progress.steps, steps);
}

void FlightLog::note_outlived_signal(int signal) {
  store(memory_->header.progress.outlived_signal, signal);
}

void FlightLog::end(Ending ending, std::string_view cause, int signal) {
  if (has_ended_.exchange(true)) return;
  Header& header = memory_->header;
  cause.copy(header.cause.data(), header.cause.size() - 1);
  header.signal = static_cast<uint8_t>(signal);
  header.ended = now();
  store(header.ending, ending);
}

template <class Write>
void FlightLog::copy_out(int most_entries, const Write& write) const {
  const uint64_t last = count_.load(std::memory_order_acquire);
  Header header{};
  copy_words(memory_->header, header);
  // Only a load of the count itself, and not of a word around it, pairs with the writer's store.
  // Runs are added before their queue, so they are counted after it.
  header.queues.count = load(memory_->header.queues.count);
  header.runs.count = load(memory_->header.runs.count);
  header.queues.offset = sizeof header;
  header.runs.offset = header.queues.offset + header.queues.count * sizeof(Queue);
  header.entries.offset = header.runs.offset + header.runs.count * sizeof(RankRun);
  header.entries.count = std::min<uint64_t>(last, most_entries);
  write(&header, sizeof header);
  for (Queue& queue : std::span(memory_->queues).first(header.queues.count)) {
    Queue copy{};
    copy_words(queue, copy);
    write(&copy, sizeof copy);
  }
  write(memory_->runs.data(), header.runs.count * sizeof(RankRun));
  // The latest first, so that a file that is cut short keeps what matters most.
  for (uint64_t number = last; number + header.entries.count > last; --number) {
    Entry copy{};
    copy_words(memory_->entry(number), copy);
    if (load(memory_->entry(number).stamp) / 4 != number) copy.stamp = 0;
    write(&copy, sizeof copy);
  }
}

bool FlightLog::write_to(const char* path) const {
  // A new file takes the old one's place whole: that may be some rank's mapping, and others may be
  // reading or replacing it too.
  std::array<char, PATH_MAX> draft{};
  if (!name_draft(path, draft)) {
    errno = ENAMETOOLONG;
    return false;
  }
  const int file = open(draft.data(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (file < 0) return false;
  int error = 0;
  copy_out(FlightRecorder::kCapacity, [&](const void* data, size_t bytes) {
    for (size_t done = 0; done < bytes && error == 0;) {
      const ssize_t count = write(file, static_cast<const char*>(data) + done, bytes - done);
      if (count < 0 && errno != EINTR) error = errno;
      done += std::max<ssize_t>(count, 0);
    }
  });
  if (close(file) != 0 && error == 0) error = errno;
  if (error == 0 && std::rename(draft.data(), path) != 0) error = errno;
  if (error != 0) {
    // On a full disk, a part is better than nothing, but not than an earlier record.
    [[maybe_unused]] const int linked = link(draft.data(), path);
    unlink(draft.data());
  }
  errno = error;
  return error == 0;
}

std::string FlightLog::image(int most_entries) const {
  std::string bytes;
  copy_out(most_entries, [&](const void* data, size_t count) {
    bytes.append(static_cast<const char*>(data), count);
  });
  return bytes;
}

std::string flight_file_name(int rank) { return text("rank-{}{}", rank, flight::kExtension); }

}  // namespace tessera::detail
