#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tessera/nn/parameter.h"

namespace tessera::nn {

/// Which dims of a parameter run along its layer's input and output. Parallel styles cut these.
struct ParameterRole {
  std::optional<int> input_dim = {};
  std::optional<int> output_dim = {};
};

struct NamedParameter {
  /// The path from the module that was asked, such as "layers.0.mlp.up.weight".
  std::string name;
  Parameter parameter;
  ParameterRole role;
};

/// A part of a model: it has named parameters and named parts of its own.
class Module {
 public:
  Module() = default;
  Module(const Module&) = delete;
  Module& operator=(const Module&) = delete;
  virtual ~Module() = default;

  /// Its own and then its parts', in the order of adding. A tied one stands under each of its
  /// names.
  std::vector<NamedParameter> named_parameters() const;
  /// The tensors for an optimizer, a tied one only once.
  std::vector<DTensor> parameters() const;

 protected:
  /// An absent parameter is left out.
  void add(std::string name, const Parameter& parameter, ParameterRole role = {});
  /// `part` must live as long as this module, as a member does.
  void add(std::string name, const Module& part);

 private:
  void check_name(const std::string& name) const;

  std::vector<NamedParameter> parameters_;
  std::vector<std::pair<std::string, const Module*>> parts_;
};

/// Modules named "0", "1", ...
template <class Part>
class ModuleList : public Module {
 public:
  template <class... Arguments>
  Part& emplace_back(Arguments&&... arguments) {
    items_.push_back(std::make_unique<Part>(std::forward<Arguments>(arguments)...));
    add(std::to_string(items_.size() - 1), *items_.back());
    return *items_.back();
  }

  int size() const { return static_cast<int>(items_.size()); }
  const Part& operator[](int index) const { return *items_.at(index); }

 private:
  std::vector<std::unique_ptr<Part>> items_;
};

/// Gives every parameter its initializer's value. Those that no plan has placed are replicated on
/// `mesh`. With the same seed, the values are the same on every mesh and under every plan.
void initialize(const Module& module, const DeviceMesh& mesh);

/// Whether a dotted name fits `pattern`, in which a part "*" stands for any one part.
bool matches(std::string_view pattern, std::string_view name);

}  // namespace tessera::nn
