#include "tests/support/dice.h"

#include <algorithm>
#include <numeric>

#include "tessera/base/detail/settings.h"

namespace tessera::testing {

int64_t Dice::divisor(int64_t value) {
  std::vector<int64_t> all;
  for (int64_t candidate = 1; candidate <= value; ++candidate) {
    if (value % candidate == 0) all.push_back(candidate);
  }
  return pick(all);
}

std::vector<int64_t> Dice::divide(int64_t total, int64_t parts) {
  std::vector<int64_t> edges(parts, total);
  for (int64_t i = 1; i < parts; ++i) edges[i] = below(total + 1);
  std::ranges::sort(edges);
  std::adjacent_difference(edges.begin(), edges.end(), edges.begin());
  return edges;
}

std::vector<int> Dice::permutation(int count) {
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  for (int i = count - 1; i > 0; --i) std::swap(order[i], order[below(i + 1)]);
  return order;
}

int seed_count(int usual) {
  const int64_t effort = detail::integer_setting("TESSERA_TEST_EFFORT", 1, 100000).value_or(1);
  return static_cast<int>(usual * effort);
}

}  // namespace tessera::testing
