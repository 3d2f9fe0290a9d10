// From a folder of flight records to a report.

#include <algorithm>

#include "tessera/collectives/detail/rank_list.h"
#include "tessera/collectives/flight/diagnosis.h"
#include "tessera/collectives/flight/rank_state.h"
#include "tessera/collectives/flight/record_folder.h"

namespace tessera {
namespace {

using detail::fail;
using detail::FlightRecords;
using detail::text;

/// A line for each set of ranks that stand alike.
void summarise(const FlightRecords& records, std::vector<std::string>& lines) {
  std::map<std::string, std::vector<int>> by_state;
  for (int rank = 0; rank < records.world_size; ++rank) {
    const auto known = records.ranks.find(rank);
    if (known == records.ranks.end()) {
      by_state["left no record"].push_back(rank);
      continue;
    }
    // A label for one rank or many has no verb.
    const std::string state = describe_state(records, known->second);
    by_state[state.substr(state.starts_with("was ") ? 4 : 0) +
             (known->second.is_cut_short ? " (the record is cut short)" : "")]
        .push_back(rank);
  }
  std::map<int, std::string> by_rank;
  for (const auto& [state, ranks] : by_state) {
    const bool alone = ranks.size() == 1 && records.ranks.contains(ranks[0]);
    by_rank[ranks[0]] = text("  {}{}: {}", detail::name_ranks(ranks),
                             alone ? ", " + records.ranks.at(ranks[0]).process : "", state);
  }
  for (const auto& [rank, line] : by_rank) lines.push_back(line);
}

/// Times count back from the latest start on any rank.
void list_entries(const FlightRecords& records, size_t most, std::vector<std::string>& lines) {
  int64_t latest = 0;
  for (const auto& [number, rank] : records.ranks) {
    if (!rank.entries.empty()) latest = std::max(latest, rank.entries.back().began);
  }
  const auto seconds = [](int64_t nanoseconds) { return static_cast<double>(nanoseconds) / 1e9; };
  for (const auto& [number, rank] : records.ranks) {
    lines.push_back(text("\nrank {}, {}", number, rank.process));
    for (size_t i = rank.entries.size() - std::min(most, rank.entries.size());
         i < rank.entries.size(); ++i) {
      const FlightRecords::Entry& entry = rank.entries[i];
      const std::string outcome = entry.state == FlightEntry::State::done
                                      ? text("took {:.6f} s", seconds(entry.ended - entry.began))
                                  : entry.state == FlightEntry::State::awaited ? "awaited"
                                                                               : "started";
      lines.push_back(text("  {:11.6f} s  {:15}  {}", seconds(entry.began - latest), outcome,
                           records.describe(entry)));
    }
  }
}

}  // namespace

std::string diagnose(const std::string& folder, const DiagnoseOptions& options) {
  if (options.entries < 0) fail("diagnose: {} entries; ask for 0 or more", options.entries);
  std::vector<std::string> notes;
  const FlightRecords records = detail::read_record_folder(folder, notes);
  std::vector<std::string> lines = {find_cause(records, detail::Evidence::files) + "."};
  summarise(records, lines);
  for (const std::string& note : notes) lines.push_back("  left out: " + note);
  if (options.entries > 0) list_entries(records, options.entries, lines);
  return detail::join(lines, "\n") + "\n";
}

}  // namespace tessera
