#include "tessera/placements/split.h"

#include "tessera/base/detail/format.h"
#include "tessera/base/detail/hash.h"
#include "tessera/placements/detail/chunks.h"

namespace tessera {

using detail::fail;
using detail::join;

struct Split::Table {
  std::vector<int64_t> sizes;
  std::vector<int64_t> units;
  std::vector<Runs> runs;
  /// The sums of the first 0, 1, ... sizes.
  std::vector<int64_t> starts = {0};

  Run segment(size_t i) const { return {starts[i], starts[i + 1]}; }
  int64_t unit(size_t segment) const { return units[units.size() == 1 ? 0 : segment]; }
  bool operator==(const Table&) const = default;
};

namespace {

Runs chunk_of(const Runs& whole, int64_t unit, int64_t parts, int64_t part) {
  return whole.take({detail::chunk_of_run({0, whole.size()}, unit, parts, part)});
}

Runs only(const Runs& whole, Run segment) { return intersect(whole, {segment}); }

void check_units(std::string_view op, int64_t size, int64_t unit) {
  if (size % unit != 0) {
    fail("{}: {} indices are not a whole number of units of {}", op, size, unit);
  }
}

}  // namespace

Split::Split(Kind kind, Table table) : kind_(kind) {
  for (const int64_t size : table.sizes) {
    int64_t end = 0;
    if (size < 0 || __builtin_add_overflow(table.starts.back(), size, &end)) {
      fail("Split: {} in the sizes [{}] is negative or too large", size, join(table.sizes));
    }
    table.starts.push_back(end);
  }
  for (const int64_t unit : table.units) {
    if (unit < 1) fail("Split: a unit must be at least 1, not {}", unit);
  }
  table_ = std::make_shared<const Table>(std::move(table));
}

Split Split::sizes(std::vector<int64_t> sizes) {
  return {Kind::sizes, {.sizes = std::move(sizes)}};
}

Split Split::zigzag() { return {Kind::zigzag, {}}; }

Split Split::runs(std::vector<Runs> runs) { return {Kind::runs, {.runs = std::move(runs)}}; }

Split Split::units(int64_t unit) { return {Kind::units, {.units = {unit}}}; }

Split Split::segments(std::vector<int64_t> sizes, std::vector<int64_t> units) {
  if (units.size() != 1 && units.size() != sizes.size()) {
    fail("Split: {} units for {} segments; give one for all or one for each", units.size(),
         sizes.size());
  }
  return {Kind::segments, {.sizes = std::move(sizes), .units = std::move(units)}};
}

Runs Split::piece(const Runs& whole, int64_t parent, int64_t parts, int64_t part) const {
  const int64_t entry = parent * parts + part;
  switch (kind_) {
    case Kind::chunks:
      return chunk_of(whole, 1, parts, part);
    case Kind::units:
      return chunk_of(whole, table_->unit(0), parts, part);
    case Kind::runs:
      return table_->runs[entry];
    case Kind::sizes: {
      const int64_t start = table_->starts[entry] - table_->starts[parent * parts];
      return whole.take(Runs::range(start, start + table_->sizes[entry]));
    }
    case Kind::zigzag: {
      const int64_t blocks = 2 * parts;
      const auto edge = [&](int64_t block) {
        return whole.size() / blocks * block + whole.size() % blocks * block / blocks;
      };
      return whole.take(
          {{edge(part), edge(part + 1)}, {edge(blocks - 1 - part), edge(blocks - part)}});
    }
    case Kind::segments:
      break;
  }
  Runs held;
  for (size_t i = 0; i < table_->sizes.size(); ++i) {
    for (const Run run : chunk_of(only(whole, table_->segment(i)), table_->unit(i), parts, part)) {
      held.append(run);
    }
  }
  return held;
}

void Split::check(std::string_view op, const std::vector<Runs>& wholes, int64_t extent,
                  int64_t parts) const {
  if (kind_ == Kind::sizes || kind_ == Kind::runs) {
    const size_t given = kind_ == Kind::sizes ? table_->sizes.size() : table_->runs.size();
    if (given != wholes.size() * parts) {
      fail("{}: {} has {} entries, but the cuts so far make {} pieces; give one for each", op,
           *this, given, wholes.size() * parts);
    }
  }
  if (kind_ == Kind::segments && table_->starts.back() != extent) {
    fail("{}: {} add up to {}, but the dim has {} indices", op, *this, table_->starts.back(),
         extent);
  }
  for (int64_t parent = 0; parent < std::ssize(wholes); ++parent) {
    const Runs& whole = wholes[parent];
    const int64_t first = parent * parts;
    if (kind_ == Kind::units) check_units(op, whole.size(), table_->unit(0));
    for (size_t i = 0; kind_ == Kind::segments && i < table_->sizes.size(); ++i) {
      check_units(op, only(whole, table_->segment(i)).size(), table_->unit(i));
    }
    if (kind_ == Kind::sizes) {
      const int64_t total = table_->starts[first + parts] - table_->starts[first];
      if (total != whole.size()) {
        fail("{}: {} add up to {} where there are {} indices to divide", op, *this, total,
             whole.size());
      }
    }
    if (kind_ != Kind::runs) continue;
    std::vector<Run> all;
    for (int64_t part = 0; part < parts; ++part) {
      all.insert(all.end(), table_->runs[first + part].begin(), table_->runs[first + part].end());
    }
    std::ranges::sort(all, [](Run a, Run b) { return a.begin < b.begin; });
    const auto overlap = [](Run a, Run b) { return a.end > b.begin; };
    if (std::ranges::adjacent_find(all, overlap) != all.end() || Runs::merge(all) != whole) {
      fail("{}: {} do not hold each of the indices {} exactly once", op, *this, whole);
    }
  }
}

uint64_t Split::hash() const {
  auto hash = static_cast<uint64_t>(kind_);
  if (!table_) return hash;
  hash = detail::mix_all(detail::mix_all(hash, table_->sizes), table_->units);
  for (const Runs& runs : table_->runs) {
    hash = detail::mix(hash, runs.run_count());
    for (const Run run : runs) hash = detail::mix(detail::mix(hash, run.begin), run.end);
  }
  return hash;
}

bool operator==(const Split& a, const Split& b) {
  return a.kind_ == b.kind_ && (a.table_ == b.table_ || *a.table_ == *b.table_);
}

std::string to_string(const Split& split) {
  using detail::text;
  const auto& table = split.table_;
  switch (split.kind_) {
    case Split::Kind::chunks:
      return "chunks";
    case Split::Kind::zigzag:
      return "zigzag";
    case Split::Kind::sizes:
      return text("sizes=[{}]", join(table->sizes));
    case Split::Kind::runs:
      return text("runs=[{}]", join(table->runs));
    case Split::Kind::units:
      return text("units={}", table->unit(0));
    case Split::Kind::segments:
      break;
  }
  return text("segments=[{}]/[{}]", join(table->sizes), join(table->units));
}

}  // namespace tessera
