#include "tessera/search/detail/dim_structures.h"

#include <numeric>

#include <boost/pending/disjoint_sets.hpp>

namespace tessera::detail {
namespace {

/// A part of a product that some op needs whole, such as a head's depth, is cut only above this.
constexpr int64_t kLeastExtentToCutAnyway = 512;

}  // namespace

class DimStructures::Builder {
 public:
  Builder(const StepGraph& graph, DimStructures& axes) : axes_(axes) {
    for (const StepGraph::Value& value : graph.values) {
      axes.first_of_value_.push_back(static_cast<int>(extents_.size()));
      extents_.insert(extents_.end(), value.shape.begin(), value.shape.end());
    }
    for (const StepGraph::Node& node : graph.nodes) {
      axes.first_of_node_.push_back(static_cast<int>(extents_.size()));
      if (node.call < 0) continue;
      for (const Rule::FactorInfo& factor : graph.call_of(node).rule.factors())
        extents_.push_back(factor.extent);
    }
    sets_ = boost::disjoint_sets_with_storage<>(extents_.size());
    for (size_t i = 0; i < graph.nodes.size(); ++i)
      relate(graph, graph.nodes[i], axes.first_of_node_[i]);
    classes_.resize(extents_.size());
    for (const auto& [dim, parts] : products_) {
      if (class_of(dim).parts.empty()) class_of(dim).parts = parts;
      for (const int part : parts) class_of(part).is_part = true;
    }
    for (const auto& [dim, start, part] : windows_) class_of(dim).windows.emplace(start, part);
    for (const int dim : needed_whole_) class_of(dim).is_needed_whole = true;
    for (const int dim : zigzags_) class_of(dim).is_zigzag = true;
    for (int dim = 0; dim < std::ssize(extents_); ++dim)
      axes.structure_of_.push_back(structure_of(dim));
  }

 private:
  using Kind = Structure::Kind;

  struct Class {
    std::vector<int> parts;
    /// By their first index.
    std::map<int64_t, int> windows;
    bool is_part = false;
    bool is_needed_whole = false;
    bool is_zigzag = false;
    int structure = -1;
  };

  Class& class_of(int dim) { return classes_[sets_.find_set(dim)]; }

  void relate(const StepGraph& graph, const StepGraph::Node& node, int first_factor) {
    if (node.kind == StepGraph::Node::Kind::redistribution) {
      for (int dim = 0; dim < node.target.ndim(); ++dim) {
        sets_.union_set(axes_.first_of_value_[node.operands[0]] + dim,
                        axes_.first_of_value_[node.results[0]] + dim);
      }
    }
    if (node.call < 0) return;
    const StepGraph::Call& call = graph.call_of(node);
    for (size_t i = 0; i < node.operands.size(); ++i) {
      if (node.operands[i] >= 0) relate(call.rule.operands()[i], node.operands[i], first_factor);
    }
    for (size_t i = 0; i < std::min(node.results.size(), call.rule.results().size()); ++i)
      relate(call.rule.results()[i].term, node.results[i], first_factor);
    Dims joint;
    for (const Rule::JointCut& cut : call.rule.joint_cuts()) {
      joint.append(cut.factors);
      for (const int factor : cut.zigzag ? cut.factors : Dims())
        zigzags_.push_back(first_factor + factor);
    }
    for (int factor = 0; factor < std::ssize(call.rule.factors()); ++factor) {
      if (call.rule.factors()[factor].role == Rule::Role::whole && !joint.contains(factor) &&
          !call.op->parts().has_composition) {
        needed_whole_.push_back(first_factor + factor);
      }
    }
  }

  void relate(const Rule::Term& term, int value, int first_factor) {
    for (int i = 0; i < std::ssize(term); ++i) {
      const int dim = axes_.first_of_value_[value] + i;
      std::vector<int> parts;
      for (const Rule::Factor factor : term[i].factors) {
        if (extents_[first_factor + factor] > 1) parts.push_back(first_factor + factor);
      }
      if (parts.empty() || term[i].reach) continue;
      if (parts.size() > 1) {
        products_.emplace_back(dim, parts);
      } else if (extents_[parts[0]] == extents_[dim]) {
        sets_.union_set(dim, parts[0]);
      } else if (term[i].part && term[i].part->step == 1 && extents_[dim] > 0) {
        windows_.push_back({parts[0], term[i].part->start, dim});
      }
    }
  }

  int structure_of(int dim) {
    Class& own = class_of(dim);
    if (own.structure >= 0) return own.structure;
    const int64_t extent = extents_[dim];
    const bool stays_whole =
        extent < 2 || (own.is_part && own.is_needed_whole && extent < kLeastExtentToCutAnyway);
    // This stands for it if it turns out to be a part of itself.
    own.structure =
        intern({own.is_zigzag ? Kind::zigzag : Kind::chunks, extent, stays_whole ? 0 : 1});
    if (own.is_zigzag || stays_whole) return own.structure;
    Structure made{Kind::product, extent, 0};
    for (const int part : own.parts) {
      made.parts.push_back(structure_of(part));
      made.axes += axes_.count(made.parts.back());
    }
    if (own.parts.empty()) {
      made = {Kind::segments, extent, 1};
      int64_t end = 0;
      for (auto next = own.windows.find(0); next != own.windows.end();
           next = own.windows.find(end)) {
        made.parts.push_back(structure_of(next->second));
        made.axes = std::min(made.axes, axes_.count(made.parts.back()));
        end += extents_[next->second];
      }
      if (end != extent) return own.structure;
    }
    if (made.axes > 0) own.structure = intern(made);
    return own.structure;
  }

  int intern(const Structure& structure) {
    const auto [known, is_new] = interned_.try_emplace(structure, interned_.size());
    if (is_new) axes_.structures_.push_back(structure);
    return known->second;
  }

  struct WindowOf {
    int dim;
    int64_t start;
    int part;
  };

  DimStructures& axes_;
  std::vector<int64_t> extents_;
  boost::disjoint_sets_with_storage<> sets_;
  std::vector<std::pair<int, std::vector<int>>> products_;
  std::vector<WindowOf> windows_;
  std::vector<int> needed_whole_;
  std::vector<int> zigzags_;
  std::vector<Class> classes_;
  std::map<Structure, int> interned_;
};

DimStructures::DimStructures(const StepGraph& graph, Shape mesh_shape)
    : mesh_shape_(std::move(mesh_shape)) {
  const Builder builder(graph, *this);
}

const std::optional<DimLayout>& DimStructures::lay_out(int structure,
                                                       const std::vector<MeshDimSet>& cuts) const {
  std::vector<uint32_t> key = {static_cast<uint32_t>(structure)};
  for (const MeshDimSet dims : cuts) key.push_back(dims.bits());
  const auto known = layouts_.find(key);
  if (known != layouts_.end()) return known->second;
  return layouts_.emplace(key, make_layout(structures_[structure], cuts)).first->second;
}

std::optional<DimLayout> DimStructures::make_layout(const Structure& structure,
                                                    const std::vector<MeshDimSet>& cuts) const {
  using enum Structure::Kind;
  if (std::ranges::all_of(cuts, &MeshDimSet::empty)) return DimLayout(structure.extent);
  if (structure.parts.empty()) {
    if (group_size(mesh_shape_, cuts[0]) > structure.extent) return std::nullopt;
    DimFactor factor{structure.extent, {}};
    for (const int dim : cuts[0].list())
      factor.cuts.push_back({dim, structure.kind == zigzag ? Split::zigzag() : Split::chunks()});
    return DimLayout(mesh_shape_, {factor});
  }
  std::vector<DimLayout> parts;
  auto next = cuts.begin();
  for (const int part : structure.parts) {
    std::vector<MeshDimSet> own(count(part));
    if (structure.kind == segments) own[0] = cuts[0];
    for (MeshDimSet& dims : own) dims = structure.kind == product ? *next++ : dims;
    const std::optional<DimLayout>& layout = lay_out(part, own);
    if (!layout) return std::nullopt;
    parts.push_back(*layout);
  }
  if (structure.kind == product)
    return std::accumulate(parts.begin() + 1, parts.end(), parts[0], DimLayout::merge);
  return DimLayout(mesh_shape_, structure.extent, cuts[0], [&](const Coordinate& at) {
    Runs all;
    int64_t start = 0;
    for (const DimLayout& part : parts) {
      for (const Run run : part.indices(at)) all.append({start + run.begin, start + run.end});
      start += part.extent();
    }
    return all;
  });
}

}  // namespace tessera::detail
