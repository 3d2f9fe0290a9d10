#include "tessera/collectives/messages/halving.h"

#include <algorithm>
#include <functional>

#include "tessera/collectives/messages/choice.h"

namespace tessera::detail {
namespace {

/// Some consecutive slots of a vector, and the path to their holder in any node.
struct Cell {
  int64_t begin;
  int64_t end;
  MemberTree::Path path = {};
};

/// Elements of a vector that travel as one piece.
struct Stretch {
  int64_t slot;
  int64_t first;
  int64_t count;
};

/// A vector in slots: the elements of a tensor, or the members' shares in the order of their paths.
class SlotVector {
 public:
  SlotVector(const MemberTree& tree, const Tensor& dense, int root)
      : tree_(tree),
        dense_(dense),
        splits_(choose_splits(tree, dense.nbytes())),
        root_path_(tree.path_to(root)) {}

  /// Small shares are bundled in a buffer, so that a cell is one message. Others stay in place.
  SlotVector(const MemberTree& tree, const std::vector<Region>& by_member, const Tensor& like)
      : tree_(tree), by_member_(&by_member), starts_{0} {
    starts_.reserve(tree.size() + 1);
    for (int slot = 0; slot < tree.size(); ++slot) {
      starts_.push_back(starts_.back() + share(slot).numel());
    }
    if (starts_.back() * item_size(like.dtype()) < kSmallestShare * tree.size()) {
      dense_ = Tensor::empty({starts_.back()}, like.dtype(), like.device());
    }
  }

  Cell whole() const { return {0, by_member_ ? tree_.size() : dense_.numel()}; }
  int64_t start(int64_t slot) const { return by_member_ ? starts_[slot] : slot; }

  /// The cells that the next level makes of `cell`.
  std::vector<Cell> divide(const Cell& cell) const {
    const int level = cell.path.size();
    const int parts = by_member_ ? tree_.level(level).radix : splits_[level];
    std::vector<Cell> cells;
    int64_t begin = cell.begin;
    for (int part = 0; part < parts; ++part) {
      const int64_t end = by_member_ ? end_of_child(cell, part)
                                     : cell.begin + (cell.end - cell.begin) * (part + 1) / parts;
      if (by_member_ && start(begin) == start(end)) {
        begin = end;
        continue;
      }
      Cell& made = cells.emplace_back(Cell{std::exchange(begin, end), end, cell.path});
      // The first part stays with the root, which so holds all of a vector that is not divided.
      made.path.push_back(by_member_ ? part : part + root_path_[level]);
    }
    return cells;
  }

  SmallVector<Stretch, 1> stretches(const Cell& cell) const {
    if (dense_.defined()) {
      return {{cell.begin, start(cell.begin), start(cell.end) - start(cell.begin)}};
    }
    SmallVector<Stretch, 1> all;
    for (int64_t slot = cell.begin; slot < cell.end; ++slot) {
      if (share(slot).numel() > 0) all.push_back({slot, start(slot), share(slot).numel()});
    }
    return all;
  }

  Region region(const Stretch& stretch) const {
    return dense_.defined() ? Region(dense_, stretch.first, stretch.count) : share(stretch.slot);
  }

  /// For `Phase::width`.
  int width(int level) const {
    int pieces = tree_.size();
    for (int below = 0; below < level; ++below) pieces /= tree_.level(below).radix;
    return std::max(tree_.level(level).radix - 1, dense_.defined() ? 1 : pieces);
  }

  /// From the shares of the members that are `wanted` to their places in the bundle, if any.
  std::vector<Copy> bundling(const std::function<bool(int)>& wanted) const {
    std::vector<Copy> copies;
    for (int slot = 0; dense_.defined() && slot < tree_.size(); ++slot) {
      if (share(slot).numel() == 0 || !wanted(tree_.by_path()[slot].member)) continue;
      copies.push_back({share(slot), Region(dense_, start(slot), share(slot).numel())});
    }
    return copies;
  }

 private:
  const Region& share(int64_t slot) const { return (*by_member_)[tree_.by_path()[slot].member]; }

  /// Past the slots in `cell` whose member is below that child, or an earlier one, of its node.
  int64_t end_of_child(const Cell& cell, int child) const {
    const int level = cell.path.size();
    int64_t weight = 1;
    for (int above = level + 1; above < tree_.depth(); ++above) weight *= tree_.level(above).radix;
    const auto slots = tree_.by_path().begin();
    const auto is_before = [&](const MemberTree::Numbered& member) {
      return member.path / weight % tree_.level(level).radix <= child;
    };
    return std::partition_point(slots + cell.begin, slots + cell.end, is_before) - slots;
  }

  const MemberTree& tree_;
  Tensor dense_;
  SmallVector<int> splits_;
  MemberTree::Path root_path_;
  const std::vector<Region>* by_member_ = nullptr;
  std::vector<int64_t> starts_;
};

/// One member's way through the levels.
class Halving {
 public:
  /// With `exchanges`, the top level divides nothing, and all holders reduce all of their cells.
  Halving(const MemberTree& tree, int rank, const SlotVector& vector, bool exchanges = false)
      : tree_(tree), rank_(rank), vector_(vector), exchanges_(exchanges), steps_(tree.depth()) {
    const SmallVector<int> nodes = tree.ancestors(rank);
    std::vector<Cell> held = {vector.whole()};
    for (int level = 0; level < tree.depth(); ++level) {
      const MemberTree::Range siblings = tree.children(level + 1, nodes[level + 1]);
      std::vector<Cell> kept;
      for (size_t index = 0; index < held.size(); ++index) {
        Holders holders;
        for (int node = siblings.begin; node < siblings.end; ++node) {
          holders.push_back(tree.follow(held[index].path, level, node));
        }
        if (is_exchange(level)) {
          steps_[level].push_back({held[index], index, holders, rank});
          continue;
        }
        for (const Cell& cell : vector.divide(held[index])) {
          const int next = holders[cell.path.back() % holders.size()];
          steps_[level].push_back({cell, index, holders, next});
          if (next == rank && level + 1 < tree.depth()) kept.push_back(cell);
        }
      }
      held = std::move(kept);
    }
  }

  /// Reduces the vector. `total` gives the place for each stretch that this member finishes.
  Phases up(ReduceOp op, const Tensor& like,
            const std::function<Region(const Stretch&)>& total) const {
    const DType wide = needs_wide_subtotals(like.dtype(), op) ? DType::float32 : like.dtype();
    Phases phases;
    phases.reserve(2 * tree_.depth());
    std::vector<Subtotal> held;
    for (int level = 0; level < tree_.depth(); ++level) {
      Phase& phase =
          phases.emplace_back(Phase{level == 0 ? like.dtype() : wide, vector_.width(level),
                                    tree_.level(level).crosses_hosts});
      phase.completes = level + 1 == tree_.depth();
      std::vector<Subtotal> kept;
      for (const Step& step : steps_[level]) {
        if (step.next == rank_ && !phase.completes) {
          const int64_t first = vector_.start(step.cell.begin);
          const int64_t count = vector_.start(step.cell.end) - first;
          kept.push_back({Tensor::empty({count}, wide, like.device()), first});
        }
        for (const Stretch& stretch : vector_.stretches(step.cell)) {
          Region term = level == 0 ? vector_.region(stretch) : held[step.whole].at(stretch);
          if (step.next != rank_) {
            phase.sends.emplace_back(step.next, std::move(term));
            continue;
          }
          const Region target = phase.completes ? total(stretch) : kept.back().at(stretch);
          phase.reductions.push_back({term, target, static_cast<int>(phase.receives.size()),
                                      step.holders.size(), step.holders.find(rank_)});
          to_others(phase.receives, step, target);
          if (is_exchange(level)) to_others(phase.sends, step, term);
        }
      }
      held = std::move(kept);
    }
    return phases;
  }

  /// Brings each cell of `data` from its last holder to all, but for a `source` that has it all.
  void down(const SlotVector& data, DType dtype, Phases& phases, int source = -1) const {
    for (int level = tree_.depth(); level-- > 0;) {
      if (is_exchange(level)) continue;
      Phase& phase =
          phases.emplace_back(Phase{dtype, data.width(level), tree_.level(level).crosses_hosts});
      for (const Step& step : steps_[level]) {
        for (const Stretch& stretch : data.stretches(step.cell)) {
          if (step.next == rank_) {
            to_others(phase.sends, step, data.region(stretch), source);
          } else if (rank_ != source) {
            phase.receives.emplace_back(step.next, data.region(stretch));
          }
        }
      }
    }
  }

  /// The cells whose last holder is not `root`, each with the other of those two members.
  std::vector<std::pair<int, Stretch>> away_from(int root) const {
    std::vector<std::pair<int, Stretch>> pieces;
    if (rank_ != root) {
      for (const Step& step : steps_.back()) {
        if (step.next == rank_) pieces.emplace_back(root, vector_.stretches(step.cell)[0]);
      }
      return pieces;
    }
    std::vector<Cell> cells = {vector_.whole()};
    for (int level = 0; level < tree_.depth(); ++level) {
      for (const Cell& cell : std::exchange(cells, {})) {
        std::ranges::move(vector_.divide(cell), std::back_inserter(cells));
      }
    }
    for (const Cell& cell : cells) {
      const int holder = tree_.follow(cell.path, tree_.depth(), 0);
      if (holder != root) pieces.emplace_back(holder, vector_.stretches(cell)[0]);
    }
    return pieces;
  }

 private:
  /// A host mostly has up to eight ranks.
  using Holders = SmallVector<int, 8>;

  /// A part of the cell that is number `whole` among those that this member holds. Of that cell's
  /// `holders` in the sibling nodes, `next` holds the part one level up.
  struct Step {
    Cell cell;
    size_t whole;
    Holders holders;
    int next;
  };
  struct Subtotal {
    Tensor values;
    int64_t first;

    Region at(const Stretch& stretch) const {
      return {values, stretch.first - first, stretch.count};
    }
  };

  bool is_exchange(int level) const { return exchanges_ && level + 1 == tree_.depth(); }

  void to_others(std::vector<Piece>& pieces, const Step& step, const Region& region,
                 int spared = -1) const {
    if (pieces.empty()) pieces.reserve(step.holders.size());
    for (const int holder : step.holders) {
      if (holder != rank_ && holder != spared) pieces.emplace_back(holder, region);
    }
  }

  const MemberTree& tree_;
  int rank_;
  const SlotVector& vector_;
  bool exchanges_;
  /// By level.
  std::vector<std::vector<Step>> steps_;
};

}  // namespace

Phases halving_all_reduce(const MemberTree& tree, int rank, const Tensor& input,
                          const Tensor& result, ReduceOp op) {
  const int top = tree.depth() - 1;
  int64_t bytes_at_top = input.nbytes();
  for (const int split : choose_splits(tree, input.nbytes()).slice(0, top)) bytes_at_top /= split;
  const SlotVector terms(tree, input, 0);
  const SlotVector totals(tree, result, 0);
  const Halving halving(tree, rank, terms,
                        all_reduce_in_one_round(tree.level(top).radix, bytes_at_top));
  Phases phases = halving.up(op, result, [&](const Stretch& part) { return totals.region(part); });
  halving.down(totals, result.dtype(), phases);
  return phases;
}

Phases halving_reduce(const MemberTree& tree, int rank, int root, const Tensor& input,
                      const Tensor& result, ReduceOp op) {
  const SlotVector terms(tree, input, root);
  const Halving halving(tree, rank, terms);
  Phase collect{input.dtype()};
  Phases phases = halving.up(op, input, [&](const Stretch& part) {
    if (rank == root) return Region(result, part.first, part.count);
    const Region total(Tensor::empty({part.count}, input.dtype(), input.device()));
    return collect.sends.emplace_back(Piece{root, total}).region;
  });
  if (rank == root) {
    for (const auto& [holder, part] : halving.away_from(root)) {
      collect.receives.push_back({holder, Region(result, part.first, part.count)});
    }
  }
  phases.push_back(std::move(collect));
  return phases;
}

Phases halving_broadcast(const MemberTree& tree, int rank, int root, const Tensor& x) {
  const SlotVector data(tree, x, root);
  const Halving halving(tree, rank, data);
  // The root deals out the cells, which their holders pass on, so it sends everything only twice.
  Phases phases = {Phase{x.dtype(), std::max(tree.size() - 1, 1)}};
  for (const auto& [peer, part] : halving.away_from(root)) {
    (rank == root ? phases[0].sends : phases[0].receives).push_back({peer, data.region(part)});
  }
  halving.down(data, x.dtype(), phases, root);
  return phases;
}

Phases halving_reduce_scatter(const MemberTree& tree, int rank, const std::vector<Region>& terms,
                              const Tensor& result, ReduceOp op) {
  const SlotVector shares(tree, terms, result);
  Phases phases =
      Halving(tree, rank, shares).up(op, result, [&](const Stretch&) { return Region(result); });
  phases[0].copies = shares.bundling([](int) { return true; });
  return phases;
}

Phases doubling_all_gather(const MemberTree& tree, int rank, const std::vector<Region>& places,
                           const Tensor& result) {
  const SlotVector shares(tree, places, result);
  Phases phases;
  Halving(tree, rank, shares).down(shares, result.dtype(), phases);
  phases[0].copies = shares.bundling([rank](int member) { return member == rank; });
  Phase& unbundle = phases.emplace_back(Phase{result.dtype()});
  unbundle.copies = shares.bundling([rank](int member) { return member != rank; });
  for (Copy& copy : unbundle.copies) std::swap(copy.from, copy.to);
  return phases;
}

}  // namespace tessera::detail
