#include <algorithm>
#include <cstdio>

#include "tessera/base/detail/format.h"
#include "tessera/base/detail/utf8.h"
#include "tessera/base/rank_context.h"
#include "tessera/checkpoint/detail/agreement.h"
#include "tessera/checkpoint/detail/checksum.h"
#include "tessera/checkpoint/detail/entries.h"
#include "tessera/dtensor/detail/tensor_state.h"

namespace tessera {
namespace {

using detail::Entries;

std::string within(const std::string& prefix, const std::string& name) {
  return prefix.empty() ? name : prefix + "." + name;
}

/// All states of a rank share one handle of a tensor, so any further handle is the program's.
struct SharedHandles {
  std::shared_ptr<const DTensor> of(const DTensor& tensor) {
    if (handles.size() >= sweep_at) {
      std::erase_if(handles, [](const auto& entry) { return entry.second.expired(); });
      sweep_at = 2 * handles.size() + 1;
    }
    auto& known = handles[tensor.defined() ? &detail::state_of(tensor) : nullptr];
    std::shared_ptr<const DTensor> handle = known.lock();
    if (!handle) known = handle = std::make_shared<const DTensor>(tensor);
    return handle;
  }

  std::map<const detail::TensorState*, std::weak_ptr<const DTensor>> handles;
  size_t sweep_at = 0;
};

}  // namespace

void CheckpointState::hold(const std::string& name, const DTensor& tensor, bool is_temporary) {
  parts_.emplace_back(
      [name, is_temporary, has_warned = std::make_shared<bool>(),
       held = RankContext::current().state<SharedHandles>().of(tensor)](Entries& entries) {
        // Saving a temporary is plain, but nobody could see what a load puts into one.
        const bool is_meant = is_temporary && entries.purpose == detail::Purpose::save;
        if (!is_meant && !*has_warned && detail::TensorState::handles(*held) == 1) {
          entries.abandoned[name] = has_warned.get();
        }
        entries.add_tensor(name, {.tensor = *held});
      });
}

void CheckpointState::add(const std::string& name, const DTensor& tensor) {
  hold(name, tensor, false);
}

void CheckpointState::add(const std::string& name, const DTensor&& tensor) {
  hold(name, tensor, true);
}

void CheckpointState::follow(const std::string& name, DTensor& variable) {
  parts_.emplace_back([name, &variable](Entries& entries) {
    entries.add_tensor(name, {.tensor = variable, .variable = &variable});
  });
}

void CheckpointState::add(const std::string& name, int64_t& value) {
  parts_.emplace_back([name, &value](Entries& entries) { entries.add_value(name, &value); });
}

void CheckpointState::add(const std::string& name, std::string& value) {
  parts_.emplace_back([name, &value](Entries& entries) { entries.add_value(name, &value); });
}

void CheckpointState::add(const std::string& name, const nn::Module& module) {
  parts_.emplace_back([name, parameters = module.distinct_parameters()](Entries& entries) {
    for (const nn::NamedParameter& named : parameters) {
      const nn::Parameter& parameter = named.parameter;
      entries.add_tensor(within(name, named.name),
                         {parameter.has_value() ? parameter.stored() : DTensor(), parameter});
    }
  });
}

void CheckpointState::add(const std::string& name, nn::Optimizer& optimizer,
                          const nn::Module& module) {
  // The slots are looked up late, since a new group moves them.
  parts_.emplace_back([name, &optimizer,
                       parameters = module.distinct_parameters()](Entries& entries) {
    std::map<const detail::TensorState*, std::string> names;
    for (const nn::NamedParameter& named : parameters) {
      if (!named.parameter.has_value()) continue;
      const DTensor& stored = named.parameter.stored();
      names[&detail::state_of(stored)] = within(name, named.name);
      if (!stored.needs_grad()) entries.frozen.insert(within(name, named.name));
    }
    for (nn::Optimizer::Slot& slot : optimizer.slots()) {
      const auto found = names.find(&detail::state_of(slot.parameter));
      if (found == names.end()) {
        detail::fail(
            "{}: the optimizer '{}' has a parameter of shape {} that the module lacks; pass the "
            "module that it trains",
            entries.op, name, slot.parameter.shape());
      }
      entries.add_value(found->second + ".steps", &slot.steps);
      for (size_t i = 0; i < slot.moments.size(); ++i) {
        entries.add_tensor(detail::text("{}.moment{}", found->second, i), {slot.moments[i]});
      }
    }
  });
}

namespace detail {

Layout TensorEntry::layout() const {
  if (tensor.defined()) return tensor.layout();
  return {shape(), mesh().shape(), parameter.placements()};
}

Entries::Entries(std::string_view op, const CheckpointState& state, Purpose purpose)
    : op(op), purpose(purpose) {
  for (const auto& part : state.parts_) part(*this);
}

void Entries::check_name(const std::string& name) const {
  if (!is_utf8(name)) fail("{}: a name is not valid UTF-8", op);
  if (name.empty() || name == "__metadata__") fail("{}: '{}' cannot be a name", op, name);
  if (tensors.contains(name) || values.contains(name)) {
    fail("{}: the name '{}' stands twice; give each thing a name of its own", op, name);
  }
}

void Entries::add_tensor(const std::string& name, const TensorEntry& entry) {
  check_name(name);
  if (!entry.tensor.defined()) {
    if (!entry.parameter.defined()) fail("{}: the tensor '{}' is undefined", op, name);
    if (purpose == Purpose::save) {
      fail("{}: the parameter '{}' has no value yet; initialize or load the model", op, name);
    }
    if (entry.parameter.placements().empty()) {
      fail("{}: the parameter '{}' is on no mesh yet; place it, or initialize the model", op, name);
    }
  } else if (purpose == Purpose::load && entry.variable == nullptr && !entry.tensor.is_leaf()) {
    fail("{}: the tensor '{}' has a history for backward; load into a leaf", op, name);
  }
  if (entry.mesh().device() == Device::meta && !entry.mesh().world().is_dry_run()) {
    fail("{}: the tensor '{}' is on the meta device, which holds no data", op, name);
  }
  tensors.emplace(name, entry);
}

void Entries::add_value(const std::string& name, ValueEntry entry) {
  check_name(name);
  values.emplace(name, entry);
}

std::vector<std::string> Entries::describe() const {
  std::vector<std::string> lines;
  lines.reserve(tensors.size() + values.size());
  for (const auto& [name, entry] : tensors) {
    lines.push_back(
        text("the tensor '{}' of shape {} and {}", name, entry.shape(), entry.tensor.dtype()));
  }
  for (const auto& [name, entry] : values) {
    if (const auto* number = std::get_if<int64_t*>(&entry)) {
      lines.push_back(text("the number '{}' = {}", name, **number));
    } else {
      lines.push_back(text("the string '{}' with the checksum {:016x}", name,
                           checksum(*std::get<std::string*>(entry))));
    }
  }
  return lines;
}

void Entries::warn_of_abandoned(const World& world) const {
  std::vector<std::string> quoted;
  for (const auto& [name, has_warned] : abandoned) {
    quoted.push_back(text("'{}'", name));
    *has_warned = true;
  }
  const std::string names = world.is_dry_run() ? join(quoted) : first_text(world, join(quoted));
  if (names.empty() || (world.rank() != 0 && !world.is_dry_run())) return;
  fmt::print(
      stderr,
      "tessera: warning: {}: only the state still holds {}, so {}; if a variable is assigned "
      "new tensors, list it with state.follow(name, variable)\n",
      op, names,
      purpose == Purpose::save ? "an old value may be saved"
                               : "the program will not see what is loaded");
}

bool Entries::is_frozen_slot(const std::string& name) const {
  const size_t dot = name.rfind('.');
  if (dot == std::string::npos || !frozen.contains(name.substr(0, dot))) return false;
  const std::string field = name.substr(dot + 1);
  return field == "steps" || field.starts_with("moment");
}

}  // namespace detail
}  // namespace tessera
