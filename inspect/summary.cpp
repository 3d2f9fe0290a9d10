#include "tessera/inspect/summary.h"

#include <map>

#include "tessera/base/detail/format.h"
#include "tessera/inspect/detail/table.h"
#include "tessera/nn/detail/module_kind.h"
#include "tessera/nn/detail/parameter_state.h"

namespace tessera::nn {
namespace {

using detail::Row;
using detail::text;

std::string bytes_text(int64_t bytes) {
  return bytes == 0 ? "0 B" : detail::with_unit(static_cast<double>(bytes), "B");
}

class SummaryWriter {
 public:
  /// The row of `module`, without its name, and below it those of all that it has.
  std::vector<Row> rows_of(const Module& module, const std::string& prefix) {
    std::vector<NamedParameter> own = module.named_parameters();
    const auto children = module.named_children();
    for (const auto& [name, child] : children)
      own.resize(own.size() - child->named_parameters().size());

    std::vector<Row> rows = {{"", detail::kind_of(module)}};
    for (const NamedParameter& named : own) rows.push_back(row_of(named, prefix));
    std::vector<std::vector<Row>> parts;
    parts.reserve(children.size());
    for (const auto& [name, child] : children)
      parts.push_back(rows_of(*child, prefix + name + "."));
    // Neighbours in a list that are alike stand once, as in "0-11  12 x Block".
    const auto is_item = [&](size_t i) { return children[i].first == std::to_string(i); };
    for (size_t first = 0, end = 1; first < parts.size(); first = end++) {
      while (end < parts.size() && is_item(first) && is_item(end) && parts[end] == parts[first])
        ++end;
      Row& head = parts[first][0];
      head[0] = children[first].first;
      if (end - first > 1)
        head = {text("{}-{}", first, end - 1), text("{} x {}", end - first, head[1])};
      rows.insert(rows.end(), parts[first].begin(), parts[first].end());
    }
    for (size_t i = 1; i < rows.size(); ++i) rows[i][0].insert(0, "  ");
    return rows;
  }

  std::string totals() const {
    std::string lines = text("{} elements, of which {} are trained\n", elements_, trained_);
    for (auto first = bytes_by_rank_.begin(); first != bytes_by_rank_.end();) {
      const auto [rank, bytes] = *first;
      int last = rank;
      while (++first != bytes_by_rank_.end() && first->first == last + 1 && first->second == bytes)
        ++last;
      lines +=
          text("{}: {}\n", last == rank ? text("rank {}", rank) : text("ranks {}-{}", rank, last),
               bytes_text(bytes));
    }
    return lines;
  }

 private:
  Row row_of(const NamedParameter& named, const std::string& prefix) {
    const Parameter& parameter = named.parameter;
    const auto [first, is_new] =
        first_names_.emplace(detail::ParameterState::of(parameter).get(), prefix + named.name);
    if (!is_new) return {named.name, "tied to " + first->second};

    const Shape& shape = parameter.shape();
    const detail::ParameterState& state = *detail::ParameterState::of(parameter);
    const DTensor& stored = state.stored;
    const DType dtype = parameter.is_quantized() ? DType::uint8
                        : stored.defined()       ? stored.dtype()
                                                 : DType::float32;
    elements_ += numel(shape);
    const bool will_train =
        parameter.is_trainable() && !state.starts_frozen && !parameter.is_quantized();
    if (stored.defined() ? stored.needs_grad() : will_train) trained_ += numel(shape);
    const std::string type = text("{}{}", dtype, shape);
    if (parameter.placements().empty()) return {named.name, type, "not placed"};

    const DeviceMesh& mesh = parameter.mesh();
    const Layout layout(shape, mesh.shape(), parameter.placements());
    std::vector<int64_t> shards;
    for (int i = 0; i < mesh.size(); ++i) {
      shards.push_back(numel(layout.local_shape(detail::unravel(i, mesh.shape()))) *
                       item_size(dtype));
      bytes_by_rank_[mesh.ranks()[i]] += shards.back();
    }
    const auto [least, most] = std::ranges::minmax(shards);
    return {
        named.name, type, text("{} on {}", parameter.placements(), mesh),
        least == most ? bytes_text(most) : text("{} to {}", bytes_text(least), bytes_text(most))};
  }

  std::map<const detail::ParameterState*, std::string> first_names_;
  std::map<int, int64_t> bytes_by_rank_;
  int64_t elements_ = 0;
  int64_t trained_ = 0;
};

}  // namespace

std::string module_summary(const Module& module) {
  SummaryWriter writer;
  std::vector<Row> rows = writer.rows_of(module, "");
  rows[0] = {rows[0][1], "", "placements", "on a rank"};
  return detail::draw_table(rows, 3) + writer.totals();
}

}  // namespace tessera::nn
