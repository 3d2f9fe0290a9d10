#pragma once

#include <map>
#include <string>
#include <vector>

#include "tessera/search/plan.h"

namespace tessera::detail {

enum class Recomputation : uint8_t { none, cheap_ops, all };

struct PlanData {
  struct Parameter {
    Shape shape;
    /// Of the value to compute with.
    Placements placements;
    /// Where it is replicated there, but stored as `fully_shard` or `shard_optimizer` would.
    MeshDimSet fully_sharded = {};
    MeshDimSet optimizer_sharded = {};
  };

  /// The redistributions around one op, by the position of the operand or result.
  struct Redistributions {
    /// Of the operands. They tell ops of one name apart.
    std::vector<Shape> shapes;
    std::map<int, Placements> operands = {};
    std::map<int, Placements> results = {};
  };

  std::vector<MeshDim> mesh;
  std::map<std::string, Placements> inputs = {};
  std::map<std::string, Parameter> parameters = {};
  /// By the op's name in the step, as `Steering` gives it.
  std::map<std::string, std::vector<Redistributions>> activations = {};
  /// By block.
  std::map<std::string, Recomputation> recomputed = {};

  std::string hardware = {};
  double step_seconds = 0;
  int64_t peak_bytes = 0;
  /// Sentences for the reader.
  std::vector<std::string> reasons = {};
  /// What errors call it: its file, if it has one.
  std::string source = "Plan";

  Shape mesh_shape() const;
  /// "dp=2,tp=3"
  std::string mesh_text() const;
  std::vector<std::string> names_of(MeshDimSet dims) const;

  static search::Plan wrap(PlanData data) {
    return search::Plan(std::make_shared<const PlanData>(std::move(data)));
  }
  static const PlanData& of(const search::Plan& plan) { return *plan.data_; }
};

std::string_view to_string(Recomputation recomputation);

/// Reads what `to_json` writes. Errors start with `source`.
PlanData parse_plan(std::string_view json, const std::string& source);

}  // namespace tessera::detail
