// One body of tests for every back end: what each collective gives, against plain loops.

#include <algorithm>
#include <numeric>

#include "tests/support/dice.h"
#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

using Rows = Communicator::Rows;
using Values = std::vector<double>;

constexpr DType kDTypes[] = {DType::boolean, DType::uint8,    DType::int32,   DType::int64,
                             DType::float16, DType::bfloat16, DType::float32, DType::float64};

/// One choice of group, dtype, strides and counts, which all members draw alike.
struct Trial {
  Communicator group;
  DType dtype;
  int64_t width;
  bool strided;
  int root;
  /// Uneven counts, some of them 0.
  Rows rows;

  int rank() const { return group.rank(); }
  int size() const { return group.size(); }
  int64_t first_row(int member) const {
    return std::accumulate(rows.begin(), rows.begin() + member, int64_t{0});
  }
  int64_t total() const { return first_row(size()); }

  /// Some rows of a member's data: 0, 1 or 2, so that every dtype holds all their reductions.
  Values values(int member, int64_t count, int64_t first = 0) const {
    Values all;
    for (int64_t i = first * width; i < (first + count) * width; ++i) {
      const uint64_t mixed = (static_cast<uint64_t>(i) * 16 + member + 1) * 0x9E3779B97F4A7C15;
      all.push_back(static_cast<double>(((mixed ^ mixed >> 29U) * 0xBF58476D1CE4E5B9 >> 40U) % 3));
    }
    return all;
  }
  Tensor tensor(const Values& all) const { return Tensor::from(all, {-1, width}).to(dtype); }
  Tensor input(int64_t count) const {
    const Tensor x = tensor(values(rank(), count));
    return strided ? x.transpose(0, 1).clone().transpose(0, 1) : x;
  }

  Values joined(const std::function<Values(int member)>& part) const {
    Values all;
    for (int member = 0; member < size(); ++member) {
      for (const double value : part(member)) all.push_back(value);
    }
    return all;
  }

  Values reduced(ReduceOp op, int64_t count, int64_t first = 0) const {
    Values all = values(0, count, first);
    for (int member = 1; member < size(); ++member) {
      const Values terms = values(member, count, first);
      for (size_t i = 0; i < all.size(); ++i) {
        all[i] = op == ReduceOp::max    ? std::max(all[i], terms[i])
                 : op == ReduceOp::min  ? std::min(all[i], terms[i])
                 : op == ReduceOp::prod ? all[i] * terms[i]
                                        : all[i] + terms[i];
      }
    }
    for (double& value : all) value /= op == ReduceOp::avg ? size() : 1;
    return all;
  }

  ReduceOp draw_op(Dice& dice) const {
    const auto op = static_cast<ReduceOp>(dice.below(5));
    return op == ReduceOp::avg && !is_floating(dtype) ? ReduceOp::sum : op;
  }

  void check(Work work, const Values& expected) const {
    const Tensor result = work.wait();
    REQUIRE(result.dtype() == dtype);
    REQUIRE(distance(result, tensor(expected)) == 0);
  }
  void check_on_root(Work work, const Values& expected) const {
    if (rank() == root) return check(std::move(work), expected);
    REQUIRE(!work.wait().defined());
  }
};

void for_trials(const std::function<void(const Trial&, Dice&)>& body) {
  on_ranks({1, 2, 3, 4, 6}, [&](World& world) {
    for (int seed = 0; seed < seed_count(16); ++seed) {
      INFO("seed ", seed);
      Dice dice(100 * seed + world.size());
      std::vector<int> ranks = dice.permutation(world.size());
      if (dice.one_in(3)) ranks.resize(1 + dice.below(world.size()));
      if (std::ranges::find(ranks, world.rank()) == ranks.end()) continue;
      // Large data takes other ways: it is reduced in shares, and fetched by its receiver.
      const int64_t width = seed % 7 == 6 ? 2999 : 1 + dice.below(5);
      Rows rows;
      while (rows.size() < ranks.size()) rows.push_back(seed % 9 == 8 ? 0 : dice.below(5));
      body({world.group(ranks), kDTypes[seed % 8], width, dice.one_in(2),
            dice.below(std::ssize(ranks)), rows},
           dice);
    }
  });
}

RANKS_TEST("all_reduce gives every member the reduction") {
  for_trials([](const Trial& t, Dice& dice) {
    const ReduceOp op = t.draw_op(dice);
    t.check(t.group.all_reduce(t.input(t.total()), op), t.reduced(op, t.total()));
  });
}

RANKS_TEST("reduce gives the root the reduction") {
  for_trials([](const Trial& t, Dice& dice) {
    const ReduceOp op = t.draw_op(dice);
    t.check_on_root(t.group.reduce(t.input(t.total()), t.root, op), t.reduced(op, t.total()));
  });
}

RANKS_TEST("reduce_scatter gives each member its rows of the reduction") {
  for_trials([](const Trial& t, Dice& dice) {
    const ReduceOp op = t.draw_op(dice);
    t.check(t.group.reduce_scatter(t.input(t.total()), op, t.rows),
            t.reduced(op, t.rows[t.rank()], t.first_row(t.rank())));
  });
}

RANKS_TEST("broadcast gives every member the root's tensor") {
  for_trials([](const Trial& t, Dice&) {
    t.check(t.group.broadcast(t.input(t.total()), t.root), t.values(t.root, t.total()));
  });
}

RANKS_TEST("all_gather and gather join the members' rows in the group's order") {
  for_trials([](const Trial& t, Dice&) {
    const Tensor x = t.input(t.rows[t.rank()]);
    const Values expected = t.joined([&](int member) { return t.values(member, t.rows[member]); });
    t.check(t.group.all_gather(x, t.rows), expected);
    t.check_on_root(t.group.gather(x, t.root, t.rows), expected);
  });
}

RANKS_TEST("scatter gives each member its rows of the root's tensor") {
  for_trials([](const Trial& t, Dice&) {
    t.check(t.group.scatter(t.input(t.rank() == t.root ? t.total() : 0), t.root, t.rows),
            t.values(t.root, t.rows[t.rank()], t.first_row(t.rank())));
  });
}

RANKS_TEST("all_to_all takes another count for each pair") {
  for_trials([](const Trial& t, Dice&) {
    const auto count = [&](int from, int to) { return t.rows[(from + 2 * to) % t.size()]; };
    const auto before = [&](int from, int to) {
      int64_t rows = 0;
      for (int earlier = 0; earlier < to; ++earlier) rows += count(from, earlier);
      return rows;
    };
    Rows out;
    Rows in;
    for (int peer = 0; peer < t.size(); ++peer) {
      out.push_back(count(t.rank(), peer));
      in.push_back(count(peer, t.rank()));
    }
    t.check(t.group.all_to_all(t.input(before(t.rank(), t.size())), out, in),
            t.joined([&](int from) { return t.values(from, in[from], before(from, t.rank())); }));
  });
}

RANKS_TEST("without counts, collectives divide into chunks and join equal shares") {
  for_trials([](const Trial& t, Dice&) {
    const int64_t chunk = (t.total() + t.size() - 1) / t.size();
    const int64_t first = std::min(t.rank() * chunk, t.total());
    const int64_t own = std::min(chunk, t.total() - first);
    const Tensor x = t.input(t.total());
    t.check(t.group.scatter(x, t.root), t.values(t.root, own, first));
    t.check(t.group.reduce_scatter(x), t.reduced(ReduceOp::sum, own, first));
    t.check(t.group.all_to_all(x), t.joined([&](int from) { return t.values(from, own, first); }));
    t.check(t.group.all_gather(x), t.joined([&](int from) { return t.values(from, t.total()); }));
  });
}

RANKS_TEST("permute sends each member's tensor to its destination") {
  for_trials([](const Trial& t, Dice& dice) {
    const std::vector<int> sources = dice.permutation(t.size());
    std::vector<int> destinations(t.size());
    for (int member = 0; member < t.size(); ++member) destinations[sources[member]] = member;
    const int source = sources[t.rank()];
    t.check(t.group.permute(t.input(t.rows[t.rank()]), destinations, {t.rows[source], t.width}),
            t.values(source, t.rows[source]));
  });
}

RANKS_TEST("messages between two members arrive in the order of their sending") {
  for_trials([](const Trial& t, Dice&) {
    if (t.size() == 1) return;
    const int next = (t.rank() + 1) % t.size();
    const int previous = (t.rank() + t.size() - 1) % t.size();
    Work large = t.group.send(t.input(t.total()), next);
    Work small = t.group.send(t.input(1), next);
    Work first = t.group.receive({t.total(), t.width}, t.dtype, previous);
    t.check(t.group.receive({1, t.width}, t.dtype, previous), t.values(previous, 1));
    t.check(first, t.values(previous, t.total()));
    small.wait();
    large.wait();
  });
}

RANKS_TEST("many collectives may be under way, and be waited for in any order") {
  for_trials([](const Trial& t, Dice&) {
    std::vector<Work> works;
    for (int i = 0; i < 4; ++i) {
      works.push_back(t.group.all_reduce(t.input(i + 1)));
      works.push_back(t.group.broadcast(t.input(i), t.root));
    }
    for (const int i : Dice(t.rank()).permutation(8)) {
      t.check(works[i], i % 2 == 0 ? t.reduced(ReduceOp::sum, i / 2 + 1) : t.values(t.root, i / 2));
    }
  });
}

}  // namespace
}  // namespace tessera::testing
