#include "tessera/nn/module.h"

#include <typeinfo>

#include "tessera/base/detail/events.h"
#include "tessera/base/detail/format.h"
#include "tessera/dtensor/detail/stages.h"
#include "tessera/dtensor/detail/tensor_state.h"
#include "tessera/nn/detail/layer_error.h"
#include "tessera/nn/detail/module_kind.h"
#include "tessera/nn/detail/parameter_state.h"
#include "tessera/ops/unary.h"

namespace tessera::nn {
namespace {

using detail::LayerError;

[[noreturn, gnu::cold]] void throw_in_layer(const Layer& layer, const Error& error) {
  const std::string kind = detail::kind_of(layer);
  if (!layer.path().empty()) {
    throw LayerError(detail::text("{} (in the {} \"{}\")", error.what(), kind, layer.path()));
  }
  const auto lacks_value = [](const NamedParameter& named) { return !named.parameter.has_value(); };
  const bool may_be_forgotten = std::ranges::any_of(layer.named_parameters(), lacks_value);
  detail::fail("{} (in the {}{})", error.what(), kind,
               may_be_forgotten ? ", for which no module has called add()" : "");
}

}  // namespace

std::vector<NamedParameter> Module::named_parameters() const {
  std::vector<NamedParameter> all = parameters_;
  for (const auto& [name, part] : parts_) {
    for (NamedParameter& inner : part->named_parameters()) {
      inner.name.insert(0, name + ".");
      all.push_back(std::move(inner));
    }
  }
  return all;
}

std::vector<NamedParameter> Module::distinct_parameters() const {
  std::vector<NamedParameter> distinct;
  std::unordered_set<const detail::ParameterState*> seen;
  for (NamedParameter& named : named_parameters()) {
    if (seen.insert(detail::ParameterState::of(named.parameter).get()).second) {
      distinct.push_back(std::move(named));
    }
  }
  return distinct;
}

std::vector<DTensor> Module::parameters() const {
  std::vector<DTensor> values;
  for (const NamedParameter& named : distinct_parameters()) {
    if (named.parameter.is_quantized()) continue;
    if (named.parameter.stored().needs_grad()) values.push_back(named.parameter.stored());
  }
  return values;
}

std::vector<std::pair<std::string, const Module*>> Module::named_modules() const {
  std::vector<std::pair<std::string, const Module*>> all = {{"", this}};
  for (const auto& [name, part] : parts_) {
    for (auto& inner : part->named_modules()) {
      inner.first.insert(0, inner.first.empty() ? name : name + ".");
      all.push_back(std::move(inner));
    }
  }
  return all;
}

void Module::train(bool training) const {
  for (const auto& [name, module] : named_modules()) module->training_ = training;
}

ModuleScope::ModuleScope(std::string_view name) : before_(RankContext::current().current_module) {
  if (detail::is_watched() && !name.empty()) {
    RankContext::current().current_module = detail::lasting_name(name);
  }
}

ModuleScope::~ModuleScope() { RankContext::current().current_module = before_; }

DTensor Layer::operator()(const DTensor& x) const {
  return call(x, [this](const DTensor& input) { return forward(input); });
}

DTensor Layer::call(const DTensor& x, const Adapter& body) const try {
  const ModuleScope scope(*this);
  const DTensor input = stage_ && x.defined() ? detail::to_stage(x, *stage_) : x;
  DTensor y = input;
  for (const Adapter& adapter : before_) y = adapter(y);
  y = body(y);
  for (const Adapter& adapter : after_) y = adapter(y);
  // A write to the result must not reach the input. The new tensor shares its storage until then.
  const bool is_input =
      x.defined() && y.defined() && &detail::state_of(y) == &detail::state_of(input);
  return is_input ? to(y, y.dtype()) : y;
} catch (const Error& error) {
  // An error of a derived type keeps that, for those who catch it.
  if (typeid(error) != typeid(Error)) throw;
  throw_in_layer(*this, error);
}

DTensor Sequential::forward(const DTensor& x) const {
  DTensor y = x;
  for (const std::unique_ptr<Layer>& layer : layers_) y = (*layer)(y);
  return y;
}

void Module::check_name(const std::string& name) const {
  if (name.empty() || names_.contains(name)) {
    detail::fail("Module: the name \"{}\" is empty or taken; give each member its own", name);
  }
}

void Module::add(std::string name, const Parameter& parameter, ParameterRole role) {
  check_name(name);
  if (!parameter.defined()) return;
  names_.insert(name);
  parameters_.push_back({std::move(name), parameter, role});
}

void Module::add(std::string name, const Module& part) {
  check_name(name);
  const std::string prefix = path_.empty() ? name : path_ + "." + name;
  const auto modules = part.named_modules();
  for (const auto& [inner, module] : modules) {
    if (module != this) continue;
    detail::fail(
        "Module: with \"{}\" it would contain itself, as \"{}{}{}\"; refer to an outer module "
        "without adding it",
        name, name, inner.empty() ? "" : ".", inner);
  }
  for (const auto& [inner, module] : modules) {
    module->path_ = inner.empty() ? prefix : detail::text("{}.{}", prefix, inner);
  }
  names_.insert(name);
  parts_.emplace_back(std::move(name), &part);
}

void initialize(const Module& module, const DeviceMesh& mesh) {
  for (const NamedParameter& named : module.distinct_parameters()) {
    named.parameter.place_by_default(mesh);
    named.parameter.initialize();
  }
}

bool matches(std::string_view pattern, std::string_view name) {
  const size_t pattern_dot = pattern.find('.');
  const size_t name_dot = name.find('.');
  const std::string_view first = pattern.substr(0, pattern_dot);
  if (first != "*" && first != name.substr(0, name_dot)) return false;
  if (pattern_dot == std::string_view::npos || name_dot == std::string_view::npos) {
    return pattern_dot == name_dot;
  }
  return matches(pattern.substr(pattern_dot + 1), name.substr(name_dot + 1));
}

}  // namespace tessera::nn
