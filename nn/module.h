#pragma once

#include <cstddef>
#include <iterator>
#include <memory>
#include <optional>
#include <string>
#include <unordered_set>
#include <vector>

#include "tessera/nn/parameter.h"

namespace tessera::detail {
struct LowRankAdapter;
class Steering;
struct StagePlacer;
}  // namespace tessera::detail

namespace tessera::nn {

/// Which dims of a parameter run along its layer's input and output. Parallel styles cut these.
struct ParameterRole {
  std::optional<int> input_dim = {};
  std::optional<int> output_dim = {};
  /// Of the weights of several experts: the dim that runs along those, and the one along their
  /// hidden units, which has that many segments one after another.
  std::optional<int> expert_dim = {};
  std::optional<int> hidden_dim = {};
  int64_t hidden_segments = 1;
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
  /// The same with a tied one only under its first name.
  std::vector<NamedParameter> distinct_parameters() const;
  /// The stored tensors of those that need gradients, for an optimizer; a tied one only once.
  std::vector<DTensor> parameters() const;
  /// Itself, without a name, and all its parts.
  std::vector<std::pair<std::string, const Module*>> named_modules() const;
  /// Only the parts that it has added itself.
  std::vector<std::pair<std::string, const Module*>> named_children() const { return parts_; }

  /// Its name within the outermost module that it has been added to, such as "layers.0.mlp".
  const std::string& path() const { return path_; }

  /// Sets whether it and all its parts are in training, as they are at first. Dropout asks.
  void train(bool training = true) const;
  void eval() const { train(false); }
  bool is_training() const { return training_; }

 protected:
  /// An absent parameter is left out.
  void add(std::string name, const Parameter& parameter, ParameterRole role = {});
  /// `part` must live as long as this module, as a member does, and must not contain it.
  void add(std::string name, const Module& part);

 private:
  friend struct detail::LowRankAdapter;
  friend class detail::Steering;

  void check_name(const std::string& name) const;

  mutable bool training_ = true;
  mutable std::string path_;
  std::unordered_set<std::string> names_;
  /// An adapter comes and goes after the constructor.
  mutable std::vector<NamedParameter> parameters_;
  std::vector<std::pair<std::string, const Module*>> parts_;
  /// Of the model that a searched plan was applied to.
  mutable std::shared_ptr<detail::Steering> steering_;
};

/// While it lives, traces and dry runs put what this rank does down to that module, and its
/// gradients too. A `Layer` has one for its call.
class ModuleScope {
 public:
  explicit ModuleScope(const Module& module) : ModuleScope(module.path()) {}
  /// For any part of a program.
  explicit ModuleScope(std::string_view name);
  ModuleScope(const ModuleScope&) = delete;
  ModuleScope& operator=(const ModuleScope&) = delete;
  ~ModuleScope();

 private:
  std::string_view before_;
};

/// A module from one tensor to another, whose input and output a plan may redistribute.
class Layer : public Module {
 public:
  /// Like an op, it gives a new tensor, even if it leaves the values as they are. An `Error` inside
  /// gains the layer's name.
  DTensor operator()(const DTensor& x) const;

  using Adapter = std::function<DTensor(const DTensor&)>;
  /// Each runs after those that were added before it.
  void adapt_input(Adapter adapter) const { before_.push_back(std::move(adapter)); }
  void adapt_output(Adapter adapter) const { after_.push_back(std::move(adapter)); }

 protected:
  /// A call with `body` in place of `forward`, for a layer that takes further arguments.
  DTensor call(const DTensor& x, const Adapter& body) const;

 private:
  friend struct detail::StagePlacer;

  virtual DTensor forward(const DTensor& x) const = 0;

  /// Where its input is brought first, if it lies in one stage of a pipeline.
  mutable std::optional<DeviceMesh> stage_;
  mutable std::vector<Adapter> before_;
  mutable std::vector<Adapter> after_;
};

/// Layers of any kinds, named "0", "1", ..., that run one after another.
class Sequential : public Layer {
 public:
  template <class Part, class... Arguments>
  Part& emplace_back(Arguments&&... arguments) {
    auto made = std::make_unique<Part>(std::forward<Arguments>(arguments)...);
    Part& part = *made;
    add(std::to_string(layers_.size()), part);
    layers_.push_back(std::move(made));
    return part;
  }

 private:
  DTensor forward(const DTensor& x) const override;

  std::vector<std::unique_ptr<Layer>> layers_;
};

/// Modules named "0", "1", ...
template <class Part>
class ModuleList : public Module {
 public:
  class Iterator {
   public:
    using iterator_category = std::forward_iterator_tag;
    using value_type = Part;
    using difference_type = std::ptrdiff_t;
    using pointer = const Part*;
    using reference = const Part&;

    Iterator() = default;
    explicit Iterator(const std::unique_ptr<Part>* at) : at_(at) {}

    const Part& operator*() const { return **at_; }
    const Part* operator->() const { return at_->get(); }
    Iterator& operator++() {
      ++at_;
      return *this;
    }
    Iterator operator++(int) { return Iterator(at_++); }
    bool operator==(const Iterator&) const = default;

   private:
    const std::unique_ptr<Part>* at_ = nullptr;
  };

  template <class... Arguments>
  Part& emplace_back(Arguments&&... arguments) {
    items_.push_back(std::make_unique<Part>(std::forward<Arguments>(arguments)...));
    add(std::to_string(items_.size() - 1), *items_.back());
    return *items_.back();
  }

  int size() const { return static_cast<int>(items_.size()); }
  const Part& operator[](int index) const {
    return *items_[detail::check_index("ModuleList", "module", index, size())];
  }
  Iterator begin() const { return Iterator(items_.data()); }
  Iterator end() const { return Iterator(items_.data() + items_.size()); }

 private:
  std::vector<std::unique_ptr<Part>> items_;
};

/// Gives every parameter its initializer's value. Those that no plan has placed are replicated on
/// `mesh`. With the same seed, the values are the same on every mesh and under every plan.
void initialize(const Module& module, const DeviceMesh& mesh);

/// Whether a dotted name fits `pattern`, in which a part "*" stands for any one part.
bool matches(std::string_view pattern, std::string_view name);

}  // namespace tessera::nn
