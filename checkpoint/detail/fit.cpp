#include "tessera/checkpoint/detail/fit.h"

#include <algorithm>

#include "tessera/base/detail/format.h"
#include "tessera/checkpoint/detail/name_matcher.h"
#include "tessera/dtensor/detail/tensor_state.h"

namespace tessera::detail {
namespace {

constexpr std::string_view kRemedy = "was it saved from another model or optimizer?";
constexpr std::string_view kPartRemedy = "To load a part, pass PartialLoadOptions";

Omissions match_names(const std::string& path, const PartialLoadOptions& part, Entries& entries,
                      Index& index) {
  std::vector<std::string> names;
  names.reserve(index.tensors.size() + index.values.size());
  for (const auto& entry : index.tensors) names.push_back(entry.first);
  for (const auto& entry : index.values) names.push_back(entry.first);
  NameMatcher matcher(path, part, names);
  Omissions left;
  const auto pair_up = [&](std::string_view kind, auto& wanted, const auto& stored,
                           const auto& omit) {
    for (const auto& [name, entry] : std::exchange(wanted, {})) {
      const NameMatcher::Match match = matcher.take(name);
      if (match.stored && stored.contains(*match.stored)) {
        wanted.emplace(*match.stored, entry);
      } else if (match.may_be_missing || (!match.stored && entries.is_frozen_slot(name))) {
        left.names.missing.push_back(name);
        left.by_option |= match.may_be_missing;
        omit(entry, !match.may_be_missing);
      } else {
        fail("{}: the {} '{}' is missing; {} {}", path, kind, name, kRemedy, kPartRemedy);
      }
    }
  };
  pair_up("tensor", entries.tensors, index.tensors, [&](const TensorEntry& entry, bool is_frozen) {
    if (is_frozen) left.frozen_moments.push_back(entry.tensor);
    if (entry.tensor.defined()) left.tensors.push_back(entry);
    if (entry.parameter.defined()) left.parameters.push_back(entry.parameter);
  });
  pair_up("value", entries.values, index.values, [&](ValueEntry entry, bool is_frozen) {
    const auto* steps = std::get_if<int64_t*>(&entry);
    if (is_frozen && steps != nullptr) left.frozen_steps.push_back(*steps);
  });
  for (const auto& [name, is_allowed] : matcher.unused()) {
    if (!is_allowed && !entries.is_frozen_slot(matcher.stripped(name))) {
      fail("{}: the state has no place for the {} '{}'; {} {}", path,
           index.tensors.contains(name) ? "tensor" : "value", name, kRemedy, kPartRemedy);
    }
    left.names.unused.push_back(name);
    left.by_option |= is_allowed;
    index.tensors.erase(name);
  }
  std::ranges::sort(left.names.missing);
  matcher.check_effect(left.names);
  return left;
}

/// Makes a followed variable get a new tensor, unless nobody else sees its own or an optimizer
/// trains that. Returns the names that then share a tensor.
std::vector<SharedTarget> choose_targets(const std::string& path, Entries& entries,
                                         const std::vector<TensorEntry>& skipped) {
  std::vector<SharedTarget> shared;
  std::map<const TensorState*, std::string> taken;
  for (const auto& [name, entry] : entries.tensors) {
    if (!entry.tensor.defined() || entry.variable != nullptr) continue;
    const std::string& first = taken.emplace(&state_of(entry.tensor), name).first->second;
    if (first == name) continue;
    shared.push_back(
        {first, name,
         text("{}: '{}' and '{}' differ, but are one tensor in the state; give one a copy, by "
              "detach()",
              path, first, name)});
  }
  // A tensor that the state lists as such belongs to that name, even if the load skips it.
  std::set<const TensorState*> listed;
  std::set<const TensorState*> skipped_variables;
  for (const auto& entry : taken) listed.insert(entry.first);
  for (const TensorEntry& entry : skipped)
    (entry.variable ? skipped_variables : listed).insert(&state_of(entry.tensor));
  for (auto& [name, entry] : entries.tensors) {
    if (entry.variable == nullptr || !entry.tensor.is_leaf()) continue;
    const TensorState* own = &state_of(entry.tensor);
    if (listed.contains(own)) continue;
    // The variable and the entry are two handles.
    if (TensorState::handles(entry.tensor) > 2 && !is_optimized(entry.tensor)) {
      entry.stays_trainable = entry.tensor.needs_grad();
      continue;
    }
    const std::string& first = taken.emplace(own, name).first->second;
    const std::string refusal = text(
        "{}: '{}' and another followed variable need different values, but are one tensor that an "
        "optimizer trains; list that with add, or give the other a copy, by detach()",
        path, name);
    if (skipped_variables.contains(own)) throw Error(refusal);
    if (first != name) shared.push_back({first, name, refusal});
    entry.variable = nullptr;
  }
  return shared;
}

void check_types(const std::string& path, const Entries& entries, const Index& index) {
  for (const auto& [name, entry] : entries.tensors) {
    const IndexedTensor& stored = index.tensors.at(name);
    if (stored.shape != entry.shape()) {
      fail("{}: the tensor '{}' has the shape {}, but the state needs {}; {}", path, name,
           stored.shape, entry.shape(), kRemedy);
    }
    if (entry.tensor.defined() && stored.dtype != entry.tensor.dtype()) {
      fail("{}: the tensor '{}' is {}, but the state needs {}; load it as it is, and convert it",
           path, name, stored.dtype, entry.tensor.dtype());
    }
    if (!entry.tensor.defined() && entry.parameter.is_trainable() && !is_floating(stored.dtype)) {
      fail("{}: the tensor '{}' is {}, which cannot be trained; {}", path, name, stored.dtype,
           kRemedy);
    }
  }
  constexpr std::string_view kKinds[] = {"number", "string"};
  for (const auto& [name, entry] : entries.values) {
    const size_t kind = index.values.at(name).index();
    if (kind != entry.index()) {
      fail("{}: the value '{}' is a {}, but the state needs a {}", path, name, kKinds[kind],
           kKinds[entry.index()]);
    }
  }
}

}  // namespace

Fit fit_to_index(const PartialLoadOptions& part, Entries& entries, Index& index) {
  Fit fit{match_names(index.path, part, entries, index), {}};
  check_types(index.path, entries, index);
  fit.shared_targets = choose_targets(index.path, entries, fit.omitted.tensors);
  return fit;
}

}  // namespace tessera::detail
