#include "tessera/dtensor/local_collectives.h"

#include "tessera/base/detail/format.h"
#include "tessera/collectives/detail/collective.h"
#include "tessera/dtensor/detail/built_in.h"
#include "tessera/dtensor/detail/capturing.h"
#include "tessera/dtensor/detail/mapped_shards.h"
#include "tessera/dtensor/detail/stages.h"

namespace tessera::differentiable {
namespace {

using namespace detail;
using Rows = Communicator::Rows;

struct LocalCollective {
  CollectiveKind kind;
  Communicator group;
  Rows rows = {};
  Rows received_rows = {};

  void describe(AttributeWriter& /*writer*/) const {}

  LocalCollective transposed() const {
    using enum CollectiveKind;
    if (kind == all_to_all) return {kind, group, received_rows, rows};
    return {kind == all_gather       ? reduce_scatter
            : kind == reduce_scatter ? all_gather
                                     : kind,
            group, rows};
  }

  Work start(const Tensor& x) const {
    if (kind == CollectiveKind::all_to_all) return group.all_to_all(x, rows, received_rows);
    if (kind == CollectiveKind::all_gather) return group.all_gather(x, rows);
    if (kind == CollectiveKind::all_reduce) return group.all_reduce(x);
    return group.reduce_scatter(x, ReduceOp::sum, rows);
  }
};

const BuiltIn<LocalCollective> kLocalCollective(
    {.name = "local_collective",
     .gradient = [](const OpBackward& backward, const LocalCollective& a) -> Gradients {
       return {kLocalCollective({backward.grad()}, a.transposed())};
     },
     .uses = uses_nothing(),
     .composition = [](const Tensors& x, const LocalCollective& a) -> Tensors {
       const Tensor result = a.start(state_of(x[0]).shard).wait();
       const DeviceMesh& own = x[0].mesh();
       const DTensor y = wrap(result, own, Layout::replicated(result.shape(), own.shape()));
       state_of(y).provenance.part_since_seeding = state_of(x[0]).provenance.part_since_seeding;
       return {y};
     }},
    {.always_runs = true});

DTensor run_collective(const DTensor& x, const LocalCollective& collective) {
  const std::string_view op = to_string(collective.kind);
  refuse_capture(op, "local values depend on the layout; write it in ops on whole DTensors");
  if (x.mesh().size() != 1 || !x.mesh().is_member()) {
    fail("{}: the tensor is on {}, not on this rank's own mesh; use to_local, or redistribute", op,
         x.mesh());
  }
  if (Staging::current().running) {
    fail(
        "{}: inside run_pipeline the function also runs for stages that have no values; use "
        "moe::dispatch, or redistribute",
        op);
  }
  MappedShards& mapped = RankContext::current().state<MappedShards>();
  if (mapped.ties == nullptr) return kLocalCollective({x}, collective);
  mapped.groups.push_back(collective.group);
  DTensor y = kLocalCollective({mapped.ties->tie(x)}, collective);
  mapped.ties->add(y);
  return y;
}

}  // namespace

DTensor all_to_all(const DTensor& x, const Communicator& group, const Rows& send_rows,
                   const Rows& receive_rows) {
  if (std::ssize(send_rows) != group.size() || std::ssize(receive_rows) != group.size()) {
    fail("all_to_all: it sends {} and receives {} counts of rows; give one for each of {} members",
         send_rows.size(), receive_rows.size(), group.size());
  }
  return run_collective(x, {CollectiveKind::all_to_all, group, send_rows, receive_rows});
}

DTensor all_gather(const DTensor& x, const Communicator& group, const Rows& rows) {
  return run_collective(x, {CollectiveKind::all_gather, group, rows});
}

DTensor reduce_scatter(const DTensor& x, const Communicator& group, const Rows& rows) {
  // The gradient must know the chunks, which may be unequal.
  Rows shares = rows;
  for (int i = 0; rows.empty() && x.ndim() > 0 && i < group.size(); ++i) {
    const int64_t chunk = ceil_div(x.size(0), group.size());
    shares.push_back(std::clamp<int64_t>(x.size(0) - i * chunk, 0, chunk));
  }
  return run_collective(x, {CollectiveKind::reduce_scatter, group, shares});
}

DTensor all_reduce(const DTensor& x, const Communicator& group) {
  return run_collective(x, {CollectiveKind::all_reduce, group});
}

Rows exchange_counts(const Communicator& group, const Rows& send_rows) {
  if (std::ssize(send_rows) != group.size()) {
    fail("exchange_counts: there are {} counts; give one for each of {} members", send_rows.size(),
         group.size());
  }
  if (RankContext::current().is_dry_run) {
    fail("exchange_counts: a dry run has no other ranks to hear from; ask World::is_dry_run first");
  }
  return group.all_to_all(Tensor::from(send_rows)).wait().to_vector<int64_t>();
}

}  // namespace tessera::differentiable
