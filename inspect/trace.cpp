#include "tessera/inspect/trace.h"

#include <map>

#include "tessera/base/detail/events.h"
#include "tessera/base/detail/format.h"
#include "tessera/nn/module.h"

namespace tessera {
namespace {

Trace::Time now() { return std::chrono::system_clock::now(); }

std::string current_module() { return std::string(RankContext::current().current_module); }

/// Whether `path` is a module that fits `pattern`, or a part of one.
bool is_within(std::string_view pattern, std::string_view path) {
  for (size_t end = 0; end != std::string_view::npos && !pattern.empty();) {
    end = path.find('.', end + 1);
    if (!path.empty() && nn::matches(pattern, path.substr(0, end))) return true;
  }
  return pattern.empty();
}

/// A misspelt pattern would count zero, and so pass a test that wants none.
void check_pattern(std::string_view op, const Trace& trace, std::string_view pattern) {
  const auto fits = [&](const auto& entry) { return is_within(pattern, entry.module); };
  if (pattern.empty() || std::ranges::any_of(trace.ops(), fits) ||
      std::ranges::any_of(trace.collectives(), fits)) {
    return;
  }
  detail::fail("{}: nothing in the trace ran in a module like \"{}\"; table() lists the modules",
               op, pattern);
}

template <class Entry>
std::vector<std::string> names_of(const std::vector<Entry>& entries) {
  std::vector<std::string> names;
  names.reserve(entries.size());
  for (const Entry& entry : entries) names.push_back(entry.name);
  return names;
}

}  // namespace

class Trace::Recorder final : public detail::EventSink {
 public:
  void on_op(const detail::OpEvent& op) override {
    // The other stages' ops would crowd out the rank's own.
    if (is_in_action_ && !op.is_member) return;
    open_ops_.emplace_back(op.id, static_cast<int>(ops.size()));
    const Time start = now();
    ops.push_back({std::string(op.name), current_module(), start, start});
  }

  void on_op_end(const void* id) override {
    std::erase_if(open_ops_, [&](const auto& open) {
      if (open.first == id) ops[open.second].done_at = now();
      return open.first == id;
    });
  }

  void on_redistribution(const detail::RedistributionEvent& event) override {
    const auto [known, is_new] =
        positions_.try_emplace(event.number, static_cast<int>(redistributions.size()));
    moving_ = known->second;
    if (!is_new) return;
    const bool is_chosen = !open_ops_.empty() && ops[open_ops_.back().second].name == event.serves;
    redistributions.push_back({std::string(event.serves), current_module(), std::string(event.from),
                               std::string(event.to),
                               is_chosen ? std::optional(open_ops_.back().second) : std::nullopt,
                               now()});
  }

  void on_redistribution_pause() override { moving_.reset(); }

  void on_collective(const detail::CollectiveEvent& event) override {
    positions_[event.number] = static_cast<int>(collectives.size());
    collectives.push_back({std::string(event.name),
                           std::string(event.serves),
                           current_module(),
                           std::string(event.mesh_dims),
                           {event.ranks.begin(), event.ranks.end()},
                           event.received_bytes,
                           moving_,
                           now()});
    if (moving_) redistributions[*moving_].received_bytes += event.received_bytes;
  }

  void on_wait(uint64_t number) override {
    if (positions_.contains(number)) collectives[positions_[number]].awaited_at = now();
  }

  void on_wait_end(uint64_t number) override {
    if (const auto known = positions_.extract(number)) collectives[known.mapped()].done_at = now();
  }

  void on_action(const detail::ActionEvent& action) override {
    const Time start = now();
    actions.push_back({std::string(action.name), action.stage, action.micro_batch, start, start});
    is_in_action_ = true;
  }

  void on_action_end() override {
    if (std::exchange(is_in_action_, false)) actions.back().done_at = now();
  }

  std::vector<Action> actions;
  std::vector<Op> ops;
  std::vector<Redistribution> redistributions;
  std::vector<Collective> collectives;

 private:
  std::vector<std::pair<const void*, int>> open_ops_;
  /// From an event's number to its place in its list.
  std::map<uint64_t, int> positions_;
  std::optional<int> moving_;
  bool is_in_action_ = false;
};

Trace::Trace() : recorder_(std::make_unique<Recorder>()) {}

Trace::~Trace() = default;

const std::vector<Trace::Op>& Trace::ops() const { return recorder_->ops; }

const std::vector<Trace::Redistribution>& Trace::redistributions() const {
  return recorder_->redistributions;
}

const std::vector<Trace::Collective>& Trace::collectives() const { return recorder_->collectives; }

const std::vector<Trace::Action>& Trace::actions() const { return recorder_->actions; }

std::vector<std::string> Trace::op_names() const { return names_of(ops()); }

std::vector<std::string> Trace::collective_names() const { return names_of(collectives()); }

int64_t Trace::count(std::string_view name, std::string_view modules) const {
  check_pattern("count", *this, modules);
  const auto counts = [&](const auto& entry) {
    return entry.name == name && is_within(modules, entry.module);
  };
  return std::ranges::count_if(ops(), counts) + std::ranges::count_if(collectives(), counts);
}

int64_t Trace::received_bytes(std::string_view modules) const {
  check_pattern("received_bytes", *this, modules);
  int64_t total = 0;
  for (const Collective& collective : collectives()) {
    if (is_within(modules, collective.module)) total += collective.received_bytes;
  }
  return total;
}

void Trace::clear() { recorder_ = std::make_unique<Recorder>(); }

}  // namespace tessera
