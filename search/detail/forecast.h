#pragma once

#include <array>

#include "tessera/search/detail/choices.h"
#include "tessera/search/detail/plan_data.h"

namespace tessera::detail {

/// How collectives get in each other's way. That depends on the whole plan, so it is guessed.
struct Contention {
  /// The share of the time of gathering weights and reducing gradients that no computing hides.
  double exposed;
  /// The factor on the time of the other collectives, which queue behind those.
  double queued = 1;

  auto operator<=>(const Contention&) const = default;
};

/// The time and the memory of a step, from the strategies that are chosen and the blocks that are
/// recomputed. It ranks plans, and a dry run has the last word.
class Forecast {
 public:
  /// Both must outlive it.
  Forecast(const StepGraph& graph, const Choices& choices, int blocks);

  /// With all blocks recomputed alike.
  SelectionProblem problem(Recomputation recomputation, Contention contention) const;

  /// By block.
  using Recomputed = std::vector<Recomputation>;

  /// One assignment's costs, block by block.
  class Costs {
   public:
    double seconds(const Recomputed& recomputed, Contention contention) const;
    double peak_bytes(const Recomputed& recomputed) const;
    /// Each saving recomputes more of one block, and those that cost least for a byte come first.
    int savings() const { return static_cast<int>(savings_.size()); }
    Recomputed with_savings(int count) const;
    /// How many come within `most_bytes`, or else all.
    int savings_within(double most_bytes) const;
    /// What recomputing all blocks costs for each byte that it saves.
    double price_of_recomputing() const;

   private:
    friend class Forecast;

    struct Block {
      /// By `Recomputation`.
      std::array<double, 3> kept_bytes = {};
      std::array<double, 3> added_seconds = {};
      double gradient_bytes = 0;
      double gathered_bytes = 0;
      double working_bytes = 0;
    };

    struct Saving {
      double price;
      int block;
      Recomputation recomputation;
    };

    void list_savings();

    std::vector<Saving> savings_;
    const Forecast* forecast_ = nullptr;
    double seconds_ = 0;
    double overlapped_seconds_ = 0;
    double waiting_seconds_ = 0;
    double resident_bytes_ = 0;
    std::vector<Block> blocks_;
  };
  Costs costs_of(const Assignment& states) const;
  /// Every block that may be recomputed, in that way.
  Recomputed everywhere(Recomputation recomputation) const;

 private:
  /// Bytes that stay until backward: an operand's, a result's, or what an op saves beside those.
  struct Kept {
    enum class Part : uint8_t { operand, result, others };

    double bytes(const Strategy& strategy) const;

    int block;
    int variable;
    Part part;
    int position = 0;
    double bytes_per_element = 0;
  };
  /// A variable or an edge whose forward part runs again in backward.
  struct Repeated {
    int block;
    int index;
  };
  /// What one way to recompute does, in each block.
  struct Schedule {
    std::vector<Kept> kept;
    std::vector<Repeated> variables;
    std::vector<Repeated> edges;
  };

  Schedule schedule_for(Recomputation recomputation) const;
  /// Ops that follow only inputs stand in a block after the model's.
  int block_of(int node) const;

  const StepGraph& graph_;
  const Choices& choices_;
  std::vector<bool> may_recompute_;
  /// The blocks that the step uses, in the order of their first ops.
  std::vector<int> order_;
  std::array<Schedule, 3> schedules_;
};

}  // namespace tessera::detail
