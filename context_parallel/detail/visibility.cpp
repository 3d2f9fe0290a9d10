#include "tessera/context_parallel/detail/visibility.h"

#include <unordered_map>

namespace tessera::detail {

Visibility::Visibility(const AttentionSchedule& schedule, const AttentionSettings& settings,
                       const Call& call)
    : mask_{settings.causal, settings.window, schedule.working.keys.extent()},
      shift_(mask_.keys - schedule.working.queries.extent()),
      unpadded_(Runs::range(0, mask_.keys)) {
  // On meta there are no values, and every key within reach counts as seen.
  const auto has_values = [](const Tensor& rows) {
    return rows.defined() && rows.device() != Device::meta && rows.numel() > 0;
  };
  const Tensor ids = settings.find(Extra::documents, call);
  const Tensor visible = settings.find(Extra::key_mask, call);
  if (call.device() == Device::cuda) {
    if (has_values(ids)) mask_.gpu_documents = ids;
    if (has_values(visible)) mask_.gpu_visible = visible;
    return;
  }
  if (has_values(ids)) read_documents(ids);
  if (has_values(visible)) read_padding(visible);
}

void Visibility::read_documents(const Tensor& ids) {
  document_starts_ = ids.to_vector<int64_t>();
  document_spans_.assign(mask_.keys, {mask_.keys, 0});
  for (auto row = document_starts_.begin(); row != document_starts_.end(); row += mask_.keys) {
    std::unordered_map<int64_t, Run> spans;
    for (int64_t i = 0; i < mask_.keys; ++i) {
      spans.try_emplace(row[i], Run{i, i}).first->second.end = i + 1;
    }
    for (int64_t i = 0; i < mask_.keys; ++i) {
      const Run span = spans[row[i]];
      row[i] = span.begin;
      document_spans_[i] = {std::min(document_spans_[i].begin, span.begin),
                            std::max(document_spans_[i].end, span.end)};
    }
  }
  mask_.documents = document_starts_;
}

void Visibility::read_padding(const Tensor& visible) {
  visible_ = visible.to_vector<uint8_t>();
  mask_.visible = visible_;
  unpadded_ = {};
  for (int64_t key = 0; key < mask_.keys; ++key) {
    int64_t at = key;
    while (at < std::ssize(visible_) && visible_[at] == 0) at += mask_.keys;
    if (at < std::ssize(visible_)) unpadded_.append({key, key + 1});
  }
}

std::vector<int64_t> Visibility::positions(const Runs& queries) const {
  std::vector<int64_t> all = queries.to_vector();
  for (int64_t& position : all) position += shift_;
  return all;
}

Runs Visibility::keys_seen_by(const Runs& queries) const {
  std::vector<Run> reaches;
  for (const Run run : queries) {
    if (document_spans_.empty()) {
      reaches.push_back(
          {mask_.reach(run.begin + shift_).begin, mask_.reach(run.end - 1 + shift_).end});
      continue;
    }
    for (int64_t position = run.begin + shift_; position < run.end + shift_; ++position) {
      const Run reach = mask_.reach(position);
      reaches.push_back({std::max(reach.begin, document_spans_[position].begin),
                         std::min(reach.end, document_spans_[position].end)});
    }
  }
  return intersect(union_of(std::move(reaches)), unpadded_);
}

Runs union_of(std::vector<Run> runs) {
  std::ranges::sort(runs, {}, &Run::begin);
  Runs all;
  int64_t covered = 0;
  for (const Run run : runs) {
    all.append({std::max(run.begin, covered), run.end});
    covered = std::max(covered, run.end);
  }
  return all;
}

}  // namespace tessera::detail
