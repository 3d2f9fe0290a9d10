#pragma once

#include <optional>
#include <string_view>
#include <vector>

#include "tessera/mesh/device_mesh.h"
#include "tessera/moe/detail/expert_layouts.h"

namespace tessera::detail {

/// One rank's part in bringing tokens to their experts and back. A token's `k` choices are its
/// picks. The token is sent once to each rank that has any of those experts, and there becomes a
/// row for each such pick. Rows are sorted by expert, then by sender, then in the sender's order.
///
/// Let rank 0 have the experts 0 and 1, and rank 1 the expert 2. Rank 0's tokens a and b pick (1,
/// 0) and (2, 1), and rank 1's token c picks (0, 2).
///
///   rank 0 sends a, b to itself and b to rank 1; rank 1 sends c to both
///   at rank 0 arrive a (1, 0), b (-, 1), c (0, -), which give the rows a, c | a, b
///   at rank 1 arrive b (2, -), c (-, 2), which give the rows b, c
///
/// Without values, on `meta`, it has the sizes of an even load.
class RoutingTable {
 public:
  /// `chosen` is this rank's shard in `layouts`, with -1 for no expert. The host waits for it, and
  /// the ranks exchange counts and picks. `op` must outlive the table.
  RoutingTable(std::string_view op, const Tensor& chosen, const DeviceMesh& mesh,
               const ExpertLayouts& layouts);

  /// How many rows each of this rank's experts has, and all of them.
  const std::vector<int64_t>& sizes() const { return sizes_; }
  int64_t rows() const { return pick_of_row_.numel(); }

  /// From a shard with a row for each token to a row for each that arrives. `send_back` is the
  /// transpose: it sums what comes back for a token, and gives [tokens, width].
  Work send(const Tensor& of_tokens) const;
  Tensor send_back(const Tensor& of_arrivals) const;

  /// From arrivals to rows, and the transpose, with a factor for each pick if `weights` is defined.
  Tensor spread(const Tensor& of_arrivals) const;
  Tensor sum(const Tensor& of_rows, const Tensor& weights = {}) const;

  /// From a number for each pick, [arrivals, k], to [rows, 1], and the transpose.
  Tensor picks_to_rows(const Tensor& of_picks) const;
  Tensor rows_to_picks(const Tensor& of_rows) const;

 private:
  /// Returns the picks that arrive, as positions among this rank's experts or -1.
  std::vector<int32_t> exchange_picks(const std::vector<int64_t>& chosen, const DeviceMesh& mesh,
                                      const ExpertLayouts& layouts);
  void sort_picks(const std::vector<int32_t>& arrived, Device device);
  void assume_even_load(const DeviceMesh& mesh, const ExpertLayouts& layouts);
  Work exchange(const Tensor& x, const Communicator::Rows& out, const Communicator::Rows& in) const;

  std::string_view op_;
  int64_t tokens_;
  int64_t k_;
  /// None where no token travels. Each then arrives once, where it is.
  std::optional<Communicator> group_;
  Communicator::Rows sent_;
  Communicator::Rows received_;
  /// The token of each row that is sent, and for each token k places among those rows, or -1.
  Tensor token_of_sent_;
  Tensor sent_of_token_;
  /// Picks are numbered k * arrival + choice. One for another rank has the row -1.
  Tensor pick_of_row_;
  Tensor arrival_of_row_;
  Tensor row_of_pick_;
  std::vector<int64_t> sizes_;
};

}  // namespace tessera::detail
