#pragma once

#include <memory>
#include <vector>

#include "tessera/base/handle.h"
#include "tessera/base/reduce_op.h"
#include "tessera/tensor/tensor.h"

namespace tessera {
namespace detail {
struct Collective;
struct Group;
class Request;
}  // namespace detail

/// A collective under way. It owns its buffers and goes on while the rank computes.
class [[nodiscard]] Work {
 public:
  /// Work that is already done.
  explicit Work(Tensor result = {}) : result_(std::move(result)) {}

  /// Blocks until this rank's part is done. The result is undefined on a rank that gets none.
  Tensor wait();
  /// Whether `wait` would return at once.
  bool done();

 private:
  friend class Communicator;

  std::shared_ptr<detail::Group> group_;
  std::shared_ptr<detail::Request> request_;
  Tensor result_;
  /// For whoever watches; zero if nobody did.
  uint64_t event_number_ = 0;
};

/// An ordered group of ranks. All of them must start the same collectives in the same order; a
/// difference is an error that says who called what. Roots and peers are positions in the group.
///
/// Tensors are joined and divided along dim 0. `rows` lists each member's share of that dim and is
/// the same on all of them; without it the shares are equal when joining, and chunks when dividing.
/// Every member gets the same bits, and so does every back end with the same hosts, but for NCCL's
/// sums.
class Communicator {
 public:
  using Rows = std::vector<int64_t>;

  /// The calling rank's position.
  int rank() const;
  int size() const;
  /// The members' ranks in the world.
  const std::vector<int>& ranks() const;

  Work all_reduce(const Tensor& x, ReduceOp op = ReduceOp::sum) const;
  Work reduce(const Tensor& x, int root, ReduceOp op = ReduceOp::sum) const;
  Work reduce_scatter(const Tensor& x, ReduceOp op = ReduceOp::sum, const Rows& rows = {}) const;
  /// On the other members, `x` only gives the shape and dtype.
  Work broadcast(const Tensor& x, int root) const;
  Work all_gather(const Tensor& x, const Rows& rows = {}) const;
  Work gather(const Tensor& x, int root, const Rows& rows = {}) const;
  /// On the other members, `x` only gives the dtype and shape; with `rows`, it needs no rows.
  Work scatter(const Tensor& x, int root, const Rows& rows = {}) const;
  /// Member i gets `send_rows[i]` of this member's rows, and gives it `receive_rows[i]`. Without
  /// the lists, all pass the same shape and member i gets chunk i of each.
  Work all_to_all(const Tensor& x, const Rows& send_rows = {}, const Rows& receive_rows = {}) const;
  /// Member i sends `x` to member `destinations[i]`, and gets a tensor of `received_shape`.
  Work permute(const Tensor& x, const std::vector<int>& destinations,
               const Shape& received_shape) const;
  Work permute(const Tensor& x, const std::vector<int>& destinations) const {
    return permute(x, destinations, x.shape());
  }
  Work barrier() const;

  /// Messages between two members arrive in the order in which they were sent. A large one is not
  /// done until its receive has started.
  Work send(const Tensor& x, int to) const;
  Work receive(const Shape& shape, DType dtype, int from, Device device = Device::cpu) const;

  bool operator==(const Communicator&) const = default;

  // The rest is the library's own, and no promise is made of it.

  /// The one place that every collective passes: it is numbered, reported and queued here.
  Work start(detail::Collective collective) const;
  detail::Group& state() const { return *group_; }

 private:
  friend class World;

  explicit Communicator(std::shared_ptr<detail::Group> group) : group_(std::move(group)) {}

  static constexpr char kType[] = "Communicator";
  detail::Handle<detail::Group, kType> group_;
};

}  // namespace tessera
