// The public collectives: each checks its arguments and says which data goes where.

#include <algorithm>
#include <numeric>

#include "tessera/base/detail/hash.h"
#include "tessera/collectives/communicator.h"
#include "tessera/collectives/detail/collective.h"
#include "tessera/collectives/detail/rank_list.h"

namespace tessera {
namespace {

using detail::Collective;
using detail::fail;
using detail::Piece;
using detail::Region;
using Kind = detail::CollectiveKind;
using Rows = Communicator::Rows;

int checked_member(Kind kind, int member, int size) {
  if (member < 0 || member >= size) {
    fail("{}: a group of {} has no member {}; give a position in the group, not a world rank", kind,
         size, member);
  }
  return member;
}

void check_defined(Kind kind, const Tensor& x) {
  if (!x.defined()) fail("{}: the tensor is undefined; every member must pass one", kind);
}

Collective begin(Kind kind, const Tensor& x, const Shape& described, uint64_t details = 0) {
  check_defined(kind, x);
  return {.description = {kind, x.dtype(), described, details}, .input = x};
}

void set_reduction(Collective& collective, ReduceOp op) {
  if (is_complex(collective.input.dtype()) && op != ReduceOp::sum && op != ReduceOp::avg) {
    fail("{}: complex numbers can be reduced by sum or avg, not by {}", collective.description.kind,
         op);
  }
  if (op == ReduceOp::avg && !detail::is_inexact(collective.input.dtype())) {
    fail("{}: avg needs a floating dtype, not {}; convert it, or take the sum",
         collective.description.kind, collective.input.dtype());
  }
  collective.description.op = op;
}

int64_t rows_of(Kind kind, const Tensor& x) {
  check_defined(kind, x);
  if (x.ndim() == 0) {
    fail("{}: it works along dim 0, but the tensor has no dims; reshape it to [1]", kind);
  }
  return x.shape()[0];
}

Shape with_rows(Shape shape, int64_t rows) {
  shape[0] = rows;
  return shape;
}

Tensor empty_like(const Tensor& x, const Shape& shape) {
  return Tensor::empty(shape, x.dtype(), x.device());
}

int64_t checked_total(Kind kind, const Rows& rows, int size) {
  int64_t total = 0;
  bool valid = std::ssize(rows) == size;
  for (const int64_t count : rows) {
    valid = valid && count >= 0 && !__builtin_add_overflow(total, count, &total);
  }
  if (!valid) {
    fail("{}: the rows [{}] must be {} counts of 0 or more", kind, detail::join(rows), size);
  }
  return total;
}

/// `rows`, which must add up to `total`, or chunks of it.
Rows dividing(Kind kind, Rows rows, int64_t total, int size) {
  const int64_t chunk = detail::ceil_div(total, size);
  if (rows.empty()) {
    for (int64_t i = 0; i < size; ++i) {
      rows.push_back(std::clamp<int64_t>(total - i * chunk, 0, chunk));
    }
  }
  if (checked_total(kind, rows, size) != total) {
    fail("{}: the rows [{}] do not add up to the tensor's {}", kind, detail::join(rows), total);
  }
  return rows;
}

/// `x` divided into `rows`, a piece for each member.
std::vector<Piece> pieces(const Tensor& x, const Rows& rows) {
  std::vector<Piece> all;
  int64_t first = 0;
  for (int member = 0; member < std::ssize(rows); ++member) {
    all.push_back({member, Region(x.narrow(0, first, rows[member]))});
    first += rows[member];
  }
  return all;
}

/// The elements in each member's `rows` of `x`.
std::vector<int64_t> counts_of(const Tensor& x, Rows rows) {
  const int64_t row = numel(with_rows(x.shape(), 1));
  for (int64_t& count : rows) count *= row;
  return rows;
}

/// A gather to `root`, or to all if there is none.
Collective gathering(const Communicator& group, Kind kind, const Tensor& x, Rows rows, int root) {
  const int64_t own = rows_of(kind, x);
  if (rows.empty()) rows.assign(group.size(), own);
  const Shape joined = with_rows(x.shape(), checked_total(kind, rows, group.size()));
  if (rows[group.rank()] != own) {
    fail("{}: member {} passes {} rows, but the rows are [{}]", kind, group.rank(), own,
         detail::join(rows));
  }
  Collective collective = begin(kind, x, joined, detail::mix_all(0, rows));
  collective.description.root = root;
  if (root >= 0) {
    detail::check_shape("gather", joined);
    collective.counts = counts_of(x, rows);
  }
  for (int member = 0; member < group.size(); ++member) {
    if (root < 0 || member == root) collective.sends.push_back({member, Region(x)});
  }
  if (root < 0 || group.rank() == root) {
    collective.result = empty_like(x, joined);
    collective.receives = pieces(collective.result, rows);
  }
  return collective;
}

void check_peer(Kind kind, int peer, const Communicator& group) {
  if (checked_member(kind, peer, group.size()) == group.rank()) {
    fail("{}: member {} names itself; use the tensor directly", kind, peer);
  }
}

}  // namespace

Work Communicator::all_reduce(const Tensor& x, ReduceOp op) const {
  Collective collective = begin(Kind::all_reduce, x, x.shape());
  set_reduction(collective, op);
  collective.result = empty_like(x, x.shape());
  return start(std::move(collective));
}

Work Communicator::reduce(const Tensor& x, int root, ReduceOp op) const {
  Collective collective = begin(Kind::reduce, x, x.shape());
  set_reduction(collective, op);
  collective.description.root = checked_member(Kind::reduce, root, size());
  collective.sends = {{root, Region(x)}};
  if (rank() == root) collective.result = empty_like(x, x.shape());
  return start(std::move(collective));
}

Work Communicator::reduce_scatter(const Tensor& x, ReduceOp op, const Rows& rows) const {
  const Rows shares =
      dividing(Kind::reduce_scatter, rows, rows_of(Kind::reduce_scatter, x), size());
  Collective collective = begin(Kind::reduce_scatter, x, x.shape(), detail::mix_all(0, shares));
  set_reduction(collective, op);
  collective.sends = pieces(x, shares);
  collective.result = empty_like(x, with_rows(x.shape(), shares[rank()]));
  return start(std::move(collective));
}

Work Communicator::broadcast(const Tensor& x, int root) const {
  Collective collective = begin(Kind::broadcast, x, x.shape());
  collective.description.root = checked_member(Kind::broadcast, root, size());
  collective.result = rank() == root ? x.contiguous() : empty_like(x, x.shape());
  return start(std::move(collective));
}

Work Communicator::all_gather(const Tensor& x, const Rows& rows) const {
  return start(gathering(*this, Kind::all_gather, x, rows, -1));
}

Work Communicator::gather(const Tensor& x, int root, const Rows& rows) const {
  return start(gathering(*this, Kind::gather, x, rows, checked_member(Kind::gather, root, size())));
}

Work Communicator::scatter(const Tensor& x, int root, const Rows& rows) const {
  int64_t total = rows_of(Kind::scatter, x);
  if (rank() != root && !rows.empty()) total = checked_total(Kind::scatter, rows, size());
  const Rows shares = dividing(Kind::scatter, rows, total, size());
  Collective collective =
      begin(Kind::scatter, x, with_rows(x.shape(), total), detail::mix_all(0, shares));
  collective.description.root = checked_member(Kind::scatter, root, size());
  detail::check_shape("scatter", with_rows(x.shape(), total));
  collective.counts = counts_of(x, shares);
  if (rank() == root) collective.sends = pieces(x, shares);
  collective.result = empty_like(x, with_rows(x.shape(), shares[rank()]));
  collective.receives = {{root, Region(collective.result)}};
  return start(std::move(collective));
}

Work Communicator::all_to_all(const Tensor& x, const Rows& send_rows,
                              const Rows& receive_rows) const {
  if (send_rows.empty() != receive_rows.empty()) {
    fail("all_to_all: give both lists of rows, or neither");
  }
  const Rows out = dividing(Kind::all_to_all, send_rows, rows_of(Kind::all_to_all, x), size());
  const Rows in = receive_rows.empty() ? Rows(size(), out[rank()]) : receive_rows;
  const int64_t total = checked_total(Kind::all_to_all, in, size());
  if (in[rank()] != out[rank()]) {
    fail("all_to_all: member {} sends itself {} rows but expects {}", rank(), out[rank()],
         in[rank()]);
  }
  Collective collective = begin(Kind::all_to_all, x, with_rows(x.shape(), -1));
  collective.sends = pieces(x, out);
  collective.result = empty_like(x, with_rows(x.shape(), total));
  collective.receives = pieces(collective.result, in);
  return start(std::move(collective));
}

Work Communicator::permute(const Tensor& x, const std::vector<int>& destinations,
                           const Shape& received_shape) const {
  detail::check_ranks("permute", destinations, size());
  if (std::ssize(destinations) != size()) {
    fail("permute: {} destinations for {} members; give one for each", destinations.size(), size());
  }
  const auto source =
      static_cast<int>(std::ranges::find(destinations, rank()) - destinations.begin());
  if (source == rank() && received_shape != x.shape()) {
    fail("permute: member {} sends itself the shape {} but expects {}", rank(), x.shape(),
         received_shape);
  }
  Collective collective =
      begin(Kind::permute, x, Shape::filled(x.ndim(), -1), detail::mix_all(0, destinations));
  collective.sends = {{destinations[rank()], Region(x)}};
  collective.result = empty_like(x, received_shape);
  collective.receives = {{source, Region(collective.result)}};
  return start(std::move(collective));
}

Work Communicator::barrier() const {
  return start({.description = {Kind::barrier, DType::uint8, {}}});
}

Work Communicator::send(const Tensor& x, int to) const {
  check_peer(Kind::send, to, *this);
  Collective collective = begin(Kind::send, x, x.shape());
  collective.sends = {{to, Region(x)}};
  return start(std::move(collective));
}

Work Communicator::receive(const Shape& shape, DType dtype, int from, Device device) const {
  check_peer(Kind::receive, from, *this);
  const Tensor result = Tensor::empty(shape, dtype, device);
  return start({.description = {Kind::receive, dtype, shape},
                .result = result,
                .receives = {{from, Region(result)}}});
}

}  // namespace tessera
