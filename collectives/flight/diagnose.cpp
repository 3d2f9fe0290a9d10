// From a folder of flight records to a report.

#include <algorithm>
#include <filesystem>
#include <fstream>

#include "tessera/collectives/detail/rank_list.h"
#include "tessera/collectives/flight/diagnosis.h"
#include "tessera/collectives/flight/rank_state.h"

namespace tessera {
namespace {

namespace fs = std::filesystem;
using detail::fail;
using detail::FlightRecords;
using detail::text;

/// More than any record takes.
constexpr size_t kMostBytes = size_t{1} << 20;

std::string read_start(const fs::path& path, size_t bytes) {
  std::error_code ignored;
  std::ifstream file;
  // Opening a pipe would block.
  if (fs::is_regular_file(path, ignored)) file.open(path, std::ios::binary);
  if (!file.is_open()) fail("{}: it cannot be read", path.string());
  std::string image(bytes, '\0');
  file.read(image.data(), std::ssize(image));
  image.resize(file.gcount());
  return image;
}

std::vector<fs::path> list_records(const std::string& folder) {
  std::vector<fs::path> paths;
  std::error_code error;
  for (const fs::directory_entry& entry : fs::directory_iterator(folder, error)) {
    if (entry.path().extension() == detail::flight::kExtension) paths.push_back(entry.path());
  }
  if (error) fail("diagnose: cannot list the folder {}: {}", folder, error.message());
  if (paths.empty()) {
    fail(
        "diagnose: {} holds no *{} files; give the folder that the job named, or its "
        "TESSERA_FLIGHT_DIR",
        folder, detail::flight::kExtension);
  }
  std::ranges::sort(paths);
  return paths;
}

/// The records of the newest job. What is left out is said in `notes`.
FlightRecords read_folder(const std::string& folder, std::vector<std::string>& notes) {
  std::map<uint64_t, std::vector<fs::path>> jobs;
  std::pair<int64_t, uint64_t> newest(-1, 0);
  for (const fs::path& path : list_records(folder)) {
    try {
      const auto header = detail::read_flight_header(
          read_start(path, sizeof(detail::flight::Header)), path.string());
      if (jobs.empty()) newest = {header.began, header.job};
      newest = std::max(newest, {header.began, header.job});
      jobs[header.job].push_back(path);
    } catch (const Error& error) {
      notes.emplace_back(error.what());
    }
  }
  FlightRecords records;
  for (const auto& [job, paths] : jobs) {
    if (job != newest.second) {
      const std::string others =
          paths.size() > 1 ? text("and {} more are", paths.size() - 1) : "is";
      notes.push_back(text("{} {} of an earlier job", paths[0].string(), others));
      continue;
    }
    for (const fs::path& path : paths) {
      try {
        records.add(read_start(path, kMostBytes), path.string());
      } catch (const Error& error) {
        notes.emplace_back(error.what());
      }
    }
  }
  if (records.ranks.empty()) fail("diagnose: no record can be read: {}", notes.at(0));
  return records;
}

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
  const FlightRecords records = read_folder(folder, notes);
  std::vector<std::string> lines = {find_cause(records, detail::Evidence::files) + "."};
  summarise(records, lines);
  for (const std::string& note : notes) lines.push_back("  left out: " + note);
  if (options.entries > 0) list_entries(records, options.entries, lines);
  return detail::join(lines, "\n") + "\n";
}

}  // namespace tessera
