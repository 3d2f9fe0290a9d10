#include "tessera/collectives/flight/records.h"

#include <algorithm>
#include <cstring>

#include "tessera/collectives/detail/rank_list.h"

namespace tessera::detail {
namespace {

using flight::Header;

/// Damage must not make a reader take all memory.
constexpr int kMostRanks = 1 << 24;

/// The rows of a table that the image holds.
template <class Row>
std::vector<Row> read_table(std::string_view image, flight::Table table, bool& is_cut_short) {
  const size_t room = image.size() > table.offset ? image.size() - table.offset : 0;
  std::vector<Row> rows(std::min<size_t>(table.count, room / sizeof(Row)));
  if (!rows.empty()) std::memcpy(rows.data(), &image[table.offset], rows.size() * sizeof(Row));
  is_cut_short = is_cut_short || rows.size() < table.count;
  return rows;
}

/// Up to the first zero, and with nothing that would steer a terminal.
template <size_t N>
std::string read_text(const std::array<char, N>& stored) {
  std::string read(stored.begin(), std::find(stored.begin(), stored.end() - 1, '\0'));
  std::ranges::replace_if(
      read, [](unsigned char c) { return c < ' ' || c == 127; }, ' ');
  return read;
}

/// Empty if they are damaged or cut off.
std::vector<int> read_ranks(const flight::Queue& queue, const std::vector<flight::RankRun>& runs,
                            int world_size) {
  if (size_t{queue.first_run} + queue.run_count > runs.size()) return {};
  std::vector<int> ranks;
  for (size_t i = queue.first_run; i < size_t{queue.first_run} + queue.run_count; ++i) {
    for (int64_t k = 0; k < runs[i].count; ++k) {
      const int64_t rank = runs[i].first + k * runs[i].step;
      if (rank < 0 || rank >= world_size || std::ssize(ranks) == world_size) return {};
      ranks.push_back(static_cast<int>(rank));
    }
  }
  return ranks;
}

bool is_sound(const flight::Entry& entry) {
  return entry.stamp % 4 <= static_cast<uint8_t>(FlightEntry::State::done) &&
         entry.kind <= static_cast<uint8_t>(CollectiveKind::exit) && entry.dtype < kDTypeCount &&
         entry.op <= static_cast<uint8_t>(ReduceOp::prod) && entry.began >= 0 && entry.ended >= 0 &&
         entry.awaited >= 0;
}

FlightRecords::Entry read_entry(const flight::Entry& stored, uint32_t version) {
  Description description;
  description.kind = static_cast<CollectiveKind>(stored.kind);
  description.dtype = static_cast<DType>(stored.dtype);
  description.op = static_cast<ReduceOp>(stored.op);
  description.ndim = stored.ndim;
  description.root = stored.root;
  description.extents = stored.extents;
  description.digest = stored.digest;
  read_text(stored.serves).copy(description.serves.data(), description.serves.size() - 1);
  return {stored.queue,
          stored.sequence,
          description,
          stored.received_bytes,
          static_cast<FlightEntry::State>(stored.stamp % 4),
          stored.began,
          stored.ended,
          version == 1 ? stored.began : stored.awaited};
}

}  // namespace

Header read_flight_header(std::string_view image, std::string_view source) {
  Header header{};
  image.copy(reinterpret_cast<char*>(&header), sizeof header);
  if (image.size() < offsetof(Header, host)) {
    fail("{}: its {} bytes are too few for a flight record", source, image.size());
  }
  if (header.magic != flight::kMagic) fail("{}: it is not a flight record", source);
  if (header.version < 1 || header.version > flight::kVersion) {
    fail("{}: the record has version {}, and this Tessera reads 1 to {}; use a newer one", source,
         header.version, flight::kVersion);
  }
  if (header.rank < 0 || header.rank >= header.world_size || header.world_size > kMostRanks ||
      header.ending > flight::Ending::exited || header.ended < 0) {
    fail("{}: the record is damaged: it is of rank {} of {}", source, header.rank,
         header.world_size);
  }
  if (header.version == 1 || image.size() < sizeof header) header.progress = {};
  return header;
}

void FlightRecords::add(std::string_view image, std::string_view source) {
  const Header header = read_flight_header(image, source);
  if (world_size != 0 && world_size != header.world_size) {
    fail("{}: it is of a world of {}, and the others of {}", source, header.world_size, world_size);
  }
  world_size = header.world_size;
  Rank rank{.ending = header.ending,
            .signal = header.signal,
            .ended = header.ended,
            .cause = read_text(header.cause),
            .process = text("process {} on {}", header.process, read_text(header.host)),
            .is_cut_short =
                image.size() < (header.version == 1 ? offsetof(Header, progress) : sizeof header),
            .host = read_text(header.host),
            .progress = header.progress};

  const auto runs = read_table<flight::RankRun>(image, header.runs, rank.is_cut_short);
  for (const auto& queue : read_table<flight::Queue>(image, header.queues, rank.is_cut_short)) {
    rank.started[queue.id] = queue.started;
    if (queues.contains(queue.id)) continue;
    Queue known{read_ranks(queue, runs, world_size), queue.sender, queue.receiver};
    if (!known.ranks.empty()) queues.emplace(queue.id, std::move(known));
  }

  auto entries = read_table<flight::Entry>(image, header.entries, rank.is_cut_short);
  std::ranges::sort(
      entries, [](const flight::Entry& a, const flight::Entry& b) { return a.stamp < b.stamp; });
  for (const flight::Entry& entry : entries) {
    if (entry.stamp / 4 < std::max<uint64_t>(header.first_number, 1) || !is_sound(entry)) continue;
    rank.entries.push_back(read_entry(entry, header.version));
    rank.collectives_in_step =
        static_cast<int64_t>(entry.stamp / 4 - header.progress.entries_before);
    uint64_t& started = rank.started[entry.queue];
    started = std::max(started, entry.sequence + 1);
  }
  ranks[header.rank] = std::move(rank);
}

std::string FlightRecords::describe_place(const Entry& entry) const {
  const auto known = queues.find(entry.queue);
  if (known == queues.end()) return text("number {} of an unnamed group", entry.sequence + 1);
  const Queue& queue = known->second;
  if (queue.sender >= 0) {
    return text("message {} from rank {} to rank {}", entry.sequence + 1, queue.sender,
                queue.receiver);
  }
  return text("collective {} of the group {}", entry.sequence + 1, describe_ranks(queue.ranks));
}

std::string FlightRecords::describe(const Entry& entry) const {
  return text("{} ({})", entry.description, describe_place(entry));
}

}  // namespace tessera::detail
