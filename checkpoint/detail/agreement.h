#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "tessera/collectives/world.h"

namespace tessera::detail {

/// The message of what `step` throws, or none.
std::string failure_of(const std::function<void()>& step);

/// Runs `step`, which does not communicate. If it throws on any rank, all throw the message of the
/// lowest. No rank returns before all have run it.
void on_every_rank(const World& world, const std::function<void()>& step);

/// The text of the lowest rank whose text is not empty, on all ranks.
std::string first_text(const World& world, const std::string& own);

std::string broadcast_text(const World& world, const std::string& text, int root);

/// Reduces `count` numbers over the world, in place.
void reduce_over_world(const World& world, void* numbers, size_t count, ReduceOp op);

/// The same for rows that consist of `int64_t` alone.
template <class Row>
void reduce_rows(const World& world, std::vector<Row>& rows, ReduceOp op = ReduceOp::sum) {
  static_assert(std::has_unique_object_representations_v<Row>);
  constexpr size_t kNumberBytes = sizeof(int64_t);
  reduce_over_world(world, rows.data(), rows.size() * sizeof(Row) / kNumberBytes, op);
}

/// Throws on all ranks, in the name of `op`, if `lines` differ between them.
void require_same(const World& world, std::string_view op, const std::vector<std::string>& lines);

}  // namespace tessera::detail
