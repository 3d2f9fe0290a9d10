#include "tessera/checkpoint/partial_load.h"

#include "tessera/base/detail/format.h"
#include "tessera/checkpoint/detail/name_matcher.h"
#include "tessera/nn/detail/parameter_state.h"
#include "tessera/nn/module.h"
#include "tessera/ops/unary.h"

namespace tessera {

std::string to_string(const SkippedNames& skipped) {
  const auto line = [](std::string_view title, const std::vector<std::string>& names) {
    return names.empty() ? "" : detail::text("{}: {}\n", title, detail::join(names));
  };
  return line("stored but not loaded", skipped.unused) +
         line("left without a stored value", skipped.missing);
}

namespace detail {
namespace {

/// Whether `name`, or a name that it lies under, fits.
bool lies_under(std::string_view pattern, std::string_view name) {
  if (nn::matches(pattern, name)) return true;
  const size_t dot = name.rfind('.');
  return dot != std::string_view::npos && lies_under(pattern, name.substr(0, dot));
}

}  // namespace

NameMatcher::NameMatcher(std::string where, const PartialLoadOptions& options,
                         const std::vector<std::string>& stored)
    : where_(std::move(where)),
      options_(options),
      idle_patterns_(options.ignored.begin(), options.ignored.end()) {
  bool strips = options.strip_prefix.empty();
  for (const std::string& name : stored) {
    unused_[name] = options.allow_unused;
    if (name.starts_with(options.strip_prefix)) {
      // Of "ema.w" and "w", whoever strips "ema." means the first.
      stored_[stripped(name)] = name;
      strips = true;
    } else {
      stored_.emplace(name, name);
    }
  }
  if (!strips) {
    fail("{}: no stored name starts with '{}'{}; correct strip_prefix", where_,
         options.strip_prefix, stored.empty() ? "" : text(", and the first is '{}'", stored[0]));
  }
}

std::string NameMatcher::stripped(const std::string& stored) const {
  const std::string& prefix = options_.strip_prefix;
  if (prefix.empty() || !stored.starts_with(prefix)) return stored;
  // The prefix may be given without its dot.
  return stored.substr(prefix.size() + (stored[prefix.size()] == '.' ? 1 : 0));
}

bool NameMatcher::is_ignored(const std::string& name) {
  bool ignored = false;
  for (const std::string& pattern : options_.ignored) {
    if (!lies_under(pattern, name) && !lies_under(pattern, stripped(name))) continue;
    idle_patterns_.erase(pattern);
    ignored = true;
  }
  return ignored;
}

NameMatcher::Match NameMatcher::take(const std::string& wanted, const std::string& other_spelling) {
  const bool ignored = is_ignored(wanted);
  const auto found = stored_.find(stored_.contains(wanted) ? wanted : other_spelling);
  if (found == stored_.end()) return {std::nullopt, ignored || options_.allow_missing};
  if (is_ignored(found->second) || ignored) {
    if (unused_.contains(found->second)) unused_[found->second] = true;
    return {std::nullopt, true};
  }
  unused_.erase(found->second);
  has_taken_ = true;
  return {found->second, false};
}

std::map<std::string, bool> NameMatcher::unused() {
  for (auto& [name, is_allowed] : unused_) is_allowed = is_ignored(name) || is_allowed;
  return unused_;
}

void NameMatcher::check_effect(const SkippedNames& skipped) const {
  if (!idle_patterns_.empty()) {
    fail("{}: the pattern '{}' in `ignored` fits no name, stored or wanted; correct or remove it",
         where_, *idle_patterns_.begin());
  }
  if (!has_taken_ && !skipped.missing.empty()) {
    fail("{}: nothing would be loaded: '{}' is wanted{}; check strip_prefix and `ignored`", where_,
         skipped.missing[0],
         skipped.unused.empty() ? "" : text(", and '{}' is stored", skipped.unused[0]));
  }
}

void initialize_skipped(const nn::Parameter& parameter, std::optional<DType> dtype) {
  const nn::Initializer& initializer = ParameterState::of(parameter)->initializer;
  if (parameter.has_value() || !initializer) return;
  const DTensor value = initializer(parameter.shape(), parameter.mesh(), parameter.placements());
  parameter.set_value(dtype && is_floating(value.dtype()) ? to(value, *dtype) : value);
}

}  // namespace detail
}  // namespace tessera
