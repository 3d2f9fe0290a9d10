#include "tessera/context_parallel/balance.h"

#include <numeric>

#include "tessera/base/detail/format.h"

namespace tessera {
namespace {

using detail::fail;

void check_counts(std::string_view op, std::string_view what, const std::vector<int64_t>& counts,
                  int64_t most_in_all) {
  int64_t total = 0;
  for (const int64_t count : counts) {
    if (count < 0 || count > most_in_all - total) {
      fail("{}: {} among the {} is negative, or takes their sum past {}", op, count, what,
           most_in_all);
    }
    total += count;
  }
}

void check_parts(std::string_view op, int64_t parts) {
  constexpr int64_t kMostParts = int64_t{1} << 20;
  if (parts < 1 || parts > kMostParts) {
    fail("{}: {} parts; give the size of the mesh dim, from 1 to {}", op, parts, kMostParts);
  }
}

constexpr int64_t kLongestRow = int64_t{1} << 31;

}  // namespace

Split zigzag_by_document(const std::vector<int64_t>& document_lengths, int64_t parts) {
  check_counts("zigzag_by_document", "lengths", document_lengths, kLongestRow);
  check_parts("zigzag_by_document", parts);
  std::vector<Runs> held(parts);
  std::vector<int64_t> order(parts);
  std::iota(order.begin(), order.end(), 0);
  int64_t start = 0;
  for (const int64_t length : document_lengths) {
    const Runs document = Runs::range(start, start + length);
    start += length;
    std::vector<Runs> pieces;
    for (int64_t part = 0; part < parts; ++part) {
      pieces.push_back(Split::zigzag().piece(document, 0, parts, part));
    }
    // The longer pieces go to the parts that have least, or the remainders would pile up on some.
    std::ranges::stable_sort(pieces,
                             [](const Runs& a, const Runs& b) { return a.size() > b.size(); });
    std::ranges::stable_sort(order,
                             [&](int64_t a, int64_t b) { return held[a].size() < held[b].size(); });
    for (int64_t i = 0; i < parts; ++i) {
      for (const Run run : pieces[i]) held[order[i]].append(run);
    }
  }
  return Split::runs(std::move(held));
}

std::vector<int64_t> visible_keys(const std::vector<int64_t>& document_lengths, bool causal,
                                  std::optional<int64_t> window) {
  check_counts("visible_keys", "lengths", document_lengths, kLongestRow);
  if (window && (*window < 1 || !causal)) {
    fail("visible_keys: the window is {}; it must be 1 or more, with causal set", *window);
  }
  std::vector<int64_t> work;
  for (const int64_t length : document_lengths) {
    for (int64_t i = 0; i < length; ++i) {
      work.push_back(causal ? std::min(i + 1, window.value_or(length)) : length);
    }
  }
  return work;
}

Split balanced_by_work(const std::vector<int64_t>& work, int64_t parts) {
  check_counts("balanced_by_work", "work", work, int64_t{1} << 62);
  check_parts("balanced_by_work", parts);
  // Enough blocks to even out the work, and few enough to keep the kernel's tiles full.
  constexpr int64_t kBlocksPerPart = 16;
  struct Load {
    int64_t work = 0;
    std::vector<Run> runs = {};
  };
  const int64_t count = parts * kBlocksPerPart;
  std::vector<Load> blocks;
  for (int64_t i = 0; i < count; ++i) {
    const Run run{std::ssize(work) * i / count, std::ssize(work) * (i + 1) / count};
    if (run.size() > 0) {
      blocks.push_back(
          {std::accumulate(work.begin() + run.begin, work.begin() + run.end, int64_t{0}), {run}});
    }
  }
  const auto lighter = [](const Load& a, const Load& b) { return a.work < b.work; };
  std::stable_sort(blocks.rbegin(), blocks.rend(), lighter);
  // Each part gets one block a round, and the heaviest goes to the part that has least.
  std::vector<Load> loads(parts);
  for (int64_t i = 0; i < std::ssize(blocks); ++i) {
    if (i % parts == 0) std::ranges::stable_sort(loads, lighter);
    loads[i % parts].work += blocks[i].work;
    loads[i % parts].runs.push_back(blocks[i].runs[0]);
  }
  std::vector<Runs> held;
  held.reserve(parts);
  for (Load& load : loads) held.push_back(Runs::merge(std::move(load.runs)));
  return Split::runs(std::move(held));
}

}  // namespace tessera
