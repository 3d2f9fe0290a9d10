#include <ostream>

#include "tessera/base/detail/format.h"
#include "tessera/inspect/detail/table.h"
#include "tessera/search/detail/name_ranges.h"
#include "tessera/search/detail/plan_data.h"

namespace tessera::search {
namespace {

using namespace detail;

std::string table_of(const Row& heading, NamedTexts entries) {
  if (entries.empty()) return {};
  std::vector<Row> rows = {heading};
  for (const auto& [name, value] : with_ranges(std::move(entries)))
    rows.push_back({printable_text(name), printable_text(value)});
  return "\n" + draw_table(rows, heading.size());
}

std::string parameter_text(const PlanData& plan, const PlanData::Parameter& parameter) {
  const auto along = [&](std::string_view what, MeshDimSet dims) {
    return dims.empty() ? "" : text(", {} along {}", what, join(plan.names_of(dims), "+"));
  };
  return tessera::to_string(parameter.placements) +
         along("fully sharded", parameter.fully_sharded) +
         along("optimizer sharded", parameter.optimizer_sharded);
}

}  // namespace

std::string to_string(const Plan& plan) {
  const PlanData& data = PlanData::of(plan);
  NamedTexts inputs;
  for (const auto& [name, placements] : data.inputs)
    inputs.emplace_back(name, tessera::to_string(placements));
  NamedTexts parameters;
  for (const auto& [name, parameter] : data.parameters)
    parameters.emplace_back(name, parameter_text(data, parameter));
  NamedTexts activations;
  for (const auto& [name, entries] : data.activations) {
    std::vector<std::string> moves;
    for (const PlanData::Redistributions& entry : entries) {
      for (const auto& [i, to] : entry.operands) moves.push_back(text("operand {} to {}", i, to));
      for (const auto& [i, to] : entry.results) moves.push_back(text("result {} to {}", i, to));
    }
    activations.emplace_back(name, join(moves, "; "));
  }
  NamedTexts recomputed;
  for (const auto& [name, ops] : data.recomputed)
    recomputed.emplace_back(name, detail::to_string(ops));

  std::string whole = text("Plan for the mesh {}", printable_text(data.mesh_text()));
  if (data.step_seconds > 0) {
    whole += text(": on {}, about {} a step and {} at the peak", printable_text(data.hardware),
                  with_unit(data.step_seconds, "s"),
                  with_unit(static_cast<double>(data.peak_bytes), "B"));
  }
  whole += "\n" + table_of({"input", "placements"}, inputs) +
           table_of({"parameter", "placements"}, parameters) +
           table_of({"op", "redistributes"}, activations) +
           table_of({"block", "recomputes"}, recomputed) + (data.reasons.empty() ? "" : "\n");
  for (const std::string& reason : data.reasons) whole += printable_text(reason) + "\n";
  return whole;
}

std::ostream& operator<<(std::ostream& out, const Plan& plan) { return out << to_string(plan); }

}  // namespace tessera::search
