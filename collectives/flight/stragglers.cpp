// A rank's wait is laid to the last member that came before the wait was over. If ranks 0, 1 and 2
// come to an all-reduce at 1 s, 4 s and 9 s and each waits at once, then ranks 0 and 1 have waited
// 8 s and 5 s for rank 2, which is charged the longer. The transfer after 9 s is nobody's fault.

#include "tessera/collectives/stragglers.h"

#include <algorithm>
#include <set>

#include "tessera/collectives/detail/rank_list.h"
#include "tessera/collectives/flight/record_folder.h"

namespace tessera {
namespace {

using detail::FlightRecords;
using detail::text;
using Straggler = StragglerReport::Straggler;

/// One rank's part in a collective.
struct Attendance {
  int rank;
  const FlightRecords::Entry* entry;
};
using Meeting = std::vector<Attendance>;

/// Those that are done on all members of which there is a record, and have at least two.
std::vector<Meeting> whole_meetings(const FlightRecords& records) {
  std::map<std::pair<uint64_t, uint64_t>, Meeting> places;
  for (const auto& [number, rank] : records.ranks) {
    for (const FlightRecords::Entry& entry : rank.entries) {
      if (entry.state != FlightEntry::State::done) continue;
      places[{entry.queue, entry.sequence}].push_back({number, &entry});
    }
  }
  std::map<uint64_t, int64_t> expected;
  for (const auto& [id, queue] : records.queues) {
    expected[id] = std::ranges::count_if(queue.members(),
                                         [&](int rank) { return records.ranks.contains(rank); });
  }
  std::vector<Meeting> meetings;
  for (auto& [place, meeting] : places) {
    if (meeting.size() > 1 && std::ssize(meeting) == expected[place.first]) {
      meetings.push_back(std::move(meeting));
    }
  }
  return meetings;
}

/// By rank, how far its host's clock is ahead of the first rank's. An all-reduce or a barrier ends
/// on all members at about one time, so the median difference of their ends is that of the clocks.
std::map<int, int64_t> clock_leads(const FlightRecords& records,
                                   const std::vector<Meeting>& meetings) {
  const auto host_of = [&](int rank) -> const std::string& { return records.ranks.at(rank).host; };
  const std::string& first_host = records.ranks.begin()->second.host;
  std::map<std::string_view, std::vector<int64_t>> differences;
  for (const Meeting& meeting : meetings) {
    const detail::CollectiveKind kind = meeting[0].entry->description.kind;
    if (kind != detail::CollectiveKind::all_reduce && kind != detail::CollectiveKind::barrier) {
      continue;
    }
    const auto reference = std::ranges::find_if(
        meeting, [&](const Attendance& member) { return host_of(member.rank) == first_host; });
    if (reference == meeting.end()) continue;
    for (const auto& [rank, entry] : meeting) {
      if (host_of(rank) == first_host) continue;
      differences[host_of(rank)].push_back(entry->ended - reference->entry->ended);
    }
  }
  for (auto& [host, all] : differences) std::ranges::sort(all);
  std::map<int, int64_t> leads;
  for (const auto& [number, rank] : records.ranks) {
    const std::vector<int64_t>& all = differences[rank.host];
    leads[number] = all.empty() ? 0 : all[all.size() / 2];
  }
  return leads;
}

class WaitLedger {
 public:
  WaitLedger(const FlightRecords& records, std::map<int, int64_t> leads)
      : records_(records), leads_(std::move(leads)) {}

  void add(Meeting meeting) {
    const auto arrival = [this](const Attendance& member) {
      return time_of(member, member.entry->began);
    };
    std::ranges::sort(meeting, {}, arrival);
    std::map<int, double> longest;
    for (const Attendance& member : meeting) {
      const double end = time_of(member, member.entry->ended);
      first_ = std::min(first_, arrival(member));
      last_ = std::max(last_, end);
      const auto after = std::ranges::upper_bound(meeting, end, {}, arrival);
      if (member.entry->awaited == 0 || after == meeting.begin()) continue;
      const Attendance& late = *std::prev(after);
      const double waited = arrival(late) - time_of(member, member.entry->awaited);
      if (waited <= 0 || late.rank == member.rank) continue;
      longest[late.rank] = std::max(longest[late.rank], waited);
      accounts_[member.rank].own_waiting_seconds += waited;
      waiting_ranks_[late.rank].insert(member.rank);
    }
    for (const auto& [rank, seconds] : longest) {
      Straggler& account = accounts_[rank];
      ++account.times;
      account.seconds += seconds;
      if (seconds <= account.longest_seconds) continue;
      account.longest_seconds = seconds;
      account.longest_at = records_.describe(*meeting[0].entry);
    }
  }

  void fill_in(StragglerReport& report) const {
    report.seconds = std::max(last_ - first_, 0.0);
    for (const auto& [rank, waiting] : waiting_ranks_) {
      Straggler& straggler = report.stragglers.emplace_back(accounts_.at(rank));
      straggler.rank = rank;
      straggler.process = records_.ranks.at(rank).process;
      straggler.waiting_ranks.assign(waiting.begin(), waiting.end());
    }
    std::ranges::stable_sort(report.stragglers, std::greater(), &Straggler::seconds);
  }

 private:
  /// In seconds by the first rank's clock. A double holds these to a quarter of a microsecond.
  double time_of(const Attendance& member, int64_t nanoseconds) const {
    return (static_cast<double>(nanoseconds) - static_cast<double>(leads_.at(member.rank))) / 1e9;
  }

  const FlightRecords& records_;
  std::map<int, int64_t> leads_;
  std::map<int, Straggler> accounts_;
  std::map<int, std::set<int>> waiting_ranks_;
  double first_ = std::numeric_limits<double>::infinity();
  double last_ = 0;
};

}  // namespace

StragglerReport find_stragglers(const std::string& folder) {
  StragglerReport report;
  const FlightRecords records = detail::read_record_folder(folder, report.notes);
  std::vector<int> missing;
  for (int rank = 0; rank < records.world_size; ++rank) {
    if (!records.ranks.contains(rank)) missing.push_back(rank);
  }
  if (!missing.empty()) report.notes.push_back(detail::name_ranks(missing) + " left no record");
  const std::vector<Meeting> meetings = whole_meetings(records);
  report.collectives = std::ssize(meetings);
  WaitLedger ledger(records, clock_leads(records, meetings));
  for (const Meeting& meeting : meetings) ledger.add(meeting);
  ledger.fill_in(report);
  return report;
}

std::string to_string(const StragglerReport& report) {
  constexpr size_t kMostRows = 10;
  const std::string span = text("{} collectives over {:.3f} s", report.collectives, report.seconds);
  std::string lines;
  if (report.stragglers.empty()) {
    lines = text("No rank waited for another in {}.\n", span);
  } else {
    const Straggler& worst = report.stragglers.front();
    lines =
        text("Rank {} was waited for longest: {:.3f} s in {}.\n", worst.rank, worst.seconds, span);
    lines +=
        text("Its longest delay was {:.3f} s, at {}.\n\n", worst.longest_seconds, worst.longest_at);
    lines += "  rank  waited for   times     longest  its own waits  who waited\n";
  }
  for (size_t i = 0; i < std::min(kMostRows, report.stragglers.size()); ++i) {
    const Straggler& row = report.stragglers[i];
    lines += text("{:6}  {:8.3f} s  {:6}  {:8.3f} s  {:11.3f} s  {}, for {}\n", row.rank,
                  row.seconds, row.times, row.longest_seconds, row.own_waiting_seconds,
                  detail::name_ranks(row.waiting_ranks), row.process);
  }
  if (report.stragglers.size() > kMostRows) {
    lines += text("  and {} more\n", report.stragglers.size() - kMostRows);
  }
  for (const std::string& note : report.notes) lines += "  left out: " + note + "\n";
  return lines;
}

}  // namespace tessera
