#include <ostream>

#include "tessera/base/detail/format.h"
#include "tessera/inspect/detail/table.h"
#include "tessera/inspect/dry_run.h"

namespace tessera {
namespace {

using detail::Row;
using detail::text;
using detail::with_unit;

std::string bytes(int64_t count) { return with_unit(static_cast<double>(count), "B"); }

template <class Value>
std::map<std::string, Value> folded(const std::map<std::string, Value>& by_module) {
  std::map<std::string, Value> rows;
  for (const auto& [path, value] : by_module) rows[detail::module_row(path)] += value;
  return rows;
}

std::string work_by_module(const DryRunReport& report) {
  std::vector<Row> rows = {{"module", "FLOPs", "computing", "collectives", "received", "waiting"}};
  const auto add = [&](const std::string& name, const Workload& work) {
    rows.push_back({name, with_unit(work.flops, ""), with_unit(work.compute_seconds, "s"),
                    detail::count_or_dash(work.collectives), bytes(work.received_bytes),
                    with_unit(work.waiting_seconds, "s")});
  };
  for (const auto& [name, work] : folded(report.by_module)) add(name, work);
  add("all", report.step);
  return detail::draw_table(rows);
}

std::string work_by_mesh_dim(const DryRunReport& report) {
  std::vector<Row> rows = {{"mesh dim", "collectives", "received", "under way", "waiting"}};
  for (const auto& [name, work] : report.by_mesh_dim) {
    rows.push_back({name.empty() ? "(other groups)" : name, detail::count_or_dash(work.collectives),
                    bytes(work.received_bytes), with_unit(work.communication_seconds, "s"),
                    with_unit(work.waiting_seconds, "s")});
  }
  return rows.size() == 1 ? "" : "\n" + detail::draw_table(rows);
}

std::string memory_by_module(const DryRunReport& report) {
  std::vector<Row> rows = {{"at the peak", "parameters", "gradients", "optimizer", "activations"}};
  const auto add = [&](const std::string& name, const MemoryUse& use) {
    rows.push_back({name, bytes(use.parameters), bytes(use.gradients), bytes(use.optimizer),
                    bytes(use.activations)});
  };
  for (const auto& [name, use] : folded(report.peak_by_module)) add(name, use);
  add("all", report.peak);
  return detail::draw_table(rows);
}

std::string checkpoint_line(const DryRunReport& report) {
  if (report.checkpoint_bytes == 0) return {};
  return text("Checkpoint: {} over all ranks, of which {} index\n", bytes(report.checkpoint_bytes),
              bytes(report.checkpoint_index_bytes));
}

}  // namespace

std::string to_string(const DryRunReport& report) {
  const auto amount = [](double value, std::string_view unit) {
    return value == 0 ? text("0 {}", unit) : with_unit(value, unit);
  };
  return text(
      "Dry run of rank {} of {} on {}\n{}: about {}, of which {} waiting\n"
      "Peak memory: {} of {}{}\n{}{}\n{}{}\n{}",
      report.rank, report.ranks, detail::printable_text(report.hardware.name),
      report.steps == 0   ? "The whole program"
      : report.steps == 1 ? "One step"
                          : text("The last of {} steps", report.steps),
      amount(report.step.seconds(), "s"), amount(report.step.waiting_seconds, "s"),
      amount(static_cast<double>(report.peak.total()), "B"), bytes(report.hardware.memory_bytes),
      report.fits() ? "" : ", which does not fit", checkpoint_line(report),
      report.assumes_even_load ? "It assumes an even load on the experts.\n" : "",
      work_by_module(report), work_by_mesh_dim(report), memory_by_module(report));
}

std::ostream& operator<<(std::ostream& out, const DryRunReport& report) {
  return out << to_string(report);
}

}  // namespace tessera
