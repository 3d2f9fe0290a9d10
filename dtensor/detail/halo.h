#pragma once

#include <optional>
#include <vector>

#include "tessera/dtensor/detail/reach.h"
#include "tessera/dtensor/dtensor.h"

namespace tessera::detail {

/// One rank's window on a tensor: its shard in most dims, and in the sliding ones all that its
/// indices of a factor reach. It holds no values, only who has which part of whose window.
///
/// With the rows 0:2 | 2:3 | 3:6 and a reach of two rows to each side, the middle rank's window is
/// 0:5. It gets 0:2 from the first rank and 3:5 from the last, and sends row 2 to both.
class Halo {
 public:
  struct SlidingDim {
    int dim;
    Reach reach;
    /// It has single runs, and is cut along all mesh dims that cut the dim.
    DimLayout factor;
  };

  /// Some global indices of the tensor, with their values.
  struct Block {
    Selection indices;
    Tensor values;
  };
  using Blocks = std::vector<Block>;
  /// A run for each dim: of global indices, perhaps beyond the ends, where it slides, and of
  /// positions in the shard elsewhere.
  using Box = std::vector<Run>;

  Halo(DeviceMesh mesh, Layout layout, std::vector<SlidingDim> sliding);

  const Box& window() const { return window_; }
  Shape window_shape() const;

  /// The shard, and what the other ranks have of the window. It takes at most one collective.
  Blocks fetch(std::string_view op, const Tensor& shard) const;
  /// A part of the window, with `fill` for the zeros of the padding. It may be a view.
  Tensor read(const Blocks& blocks, const Box& box, Scalar fill = 0) const;
  /// The transpose of reading the whole window: the shard that gets the sum of all ranks' `terms`.
  Tensor send_back(std::string_view op, const Tensor& terms) const;

 private:
  struct Transfer {
    int peer;
    Selection indices;
  };

  Selection needed_at(const Coordinate& at) const;
  void plan_transfers();
  /// Sends each region to its peer, and gives the blocks that come.
  Blocks exchange(std::string_view op, const Blocks& sent, const std::vector<Transfer>& sends,
                  const std::vector<Transfer>& receives, const Tensor& like) const;
  /// Calls `visit` with views of the block and of `boxed` that show the same elements. Where an end
  /// is repeated, the first has the extent 1.
  void for_each_overlap(const Block& block, const Box& box, const Tensor& boxed,
                        const std::function<void(const Tensor&, const Tensor&)>& visit) const;

  DeviceMesh mesh_;
  Layout layout_;
  std::vector<SlidingDim> sliding_;
  Selection held_;
  Box window_;
  /// None if no rank needs anything from another.
  std::optional<Communicator> group_;
  uint64_t digest_ = 0;
  std::vector<Transfer> lent_;
  std::vector<Transfer> borrowed_;
};

}  // namespace tessera::detail
