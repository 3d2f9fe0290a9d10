#pragma once

#include <map>

#include "tessera/inspect/detail/work_estimator.h"
#include "tessera/search/detail/dim_structures.h"
#include "tessera/search/detail/strategy.h"

namespace tessera::detail {

/// The layouts of a tensor in which each mesh dim cuts one of its axes, or none.
std::vector<Layout> layouts_of_value(const StepGraph& graph, const DimStructures& axes, int value,
                                     const Shape& mesh_shape);

/// `layout`, with a sum pending along each choice of the mesh dims that hold its replicas.
std::vector<Layout> with_any_sums(const Layout& layout);

/// Finds the strategies of ops. In one, each mesh dim cuts a factor of the op's rule, carries a
/// pending sum through, or repeats the work. Its costs, its results and its gradients are those of
/// running the op on `meta`, so they hold for any op, and nothing here knows one by name.
class OpStrategies {
 public:
  /// All must outlive it.
  OpStrategies(const StepGraph& graph, const DimStructures& axes, const Hardware& hardware,
               const DeviceMesh& mesh, Prices& prices);

  /// Nodes that are alike get the same object.
  const Strategies& of(int node);

 private:
  /// What decides a node's strategies.
  struct Key {
    int call;
    std::vector<int> structures;
    /// The rule's permissions that are worth using, and the results that get a gradient.
    std::vector<int> permissions;
    std::vector<int> differentiated;

    auto operator<=>(const Key&) const = default;
  };

  void choose_permissions();
  Key key_of(int number) const;
  std::vector<std::vector<Layout>> operand_layouts(const Key& key) const;
  /// It throws if the op refuses these layouts.
  Strategy measure(const Key& key, const std::vector<Layout>& layouts);

  const StepGraph& graph_;
  const DimStructures& axes_;
  DeviceMesh mesh_;
  Prices& prices_;
  WorkEstimator clock_;
  /// By node.
  std::vector<std::vector<int>> permissions_;
  std::map<Key, Strategies> known_;
};

}  // namespace tessera::detail
