#include "tessera/nn/clipping.h"

#include <cmath>
#include <set>

#include "tessera/autograd/backward.h"
#include "tessera/base/detail/scoped.h"
#include "tessera/collectives/detail/control.h"
#include "tessera/dtensor/detail/route.h"
#include "tessera/mesh/detail/common_mesh.h"
#include "tessera/nn/module.h"
#include "tessera/ops/detail/support.h"
#include "tessera/ops/in_place.h"

namespace tessera::nn {
namespace {

using namespace detail;

constexpr std::string_view kName = "clip_grad_norm_";

/// The largest magnitude in a shard, or the sum of the magnitudes to the power `ord`.
Tensor local_term(const Tensor& shard, double ord) {
  const DType wide = compute_type(shard.dtype());
  const Tensor row = shard.to(wide).reshape({1, 1, shard.numel()});
  const auto total = [](ReduceOp op, const Tensor& x) {
    return local::reduce(op, x, {2}, x.dtype());
  };
  if (ord == 2) return total(ReduceOp::sum, local::map(MapOp::mul, wide, {&row, &row}));
  const Tensor magnitudes = local::map(MapOp::abs, wide, {&row});
  if (std::isinf(ord)) return total(ReduceOp::max, magnitudes);
  const Tensor power = Tensor::full({}, ord, DType::float64, shard.device());
  return total(ReduceOp::sum, local::map(MapOp::pow, DType::float64, {&magnitudes, &power}));
}

/// Whether this rank's is the first replica of its shard. With `across_slices`, the other slices of
/// the mesh's root count as replicas too.
bool counts_here(const DTensor& x, bool across_slices) {
  if (!x.mesh().is_member()) return false;
  const DeviceMesh wide = across_slices ? with_other_slices(x.mesh()) : x.mesh();
  const Coordinate& at = wide.coordinate();
  const int added = wide.ndim() - x.mesh().ndim();
  for (int dim = 0; dim < wide.ndim(); ++dim) {
    if (at[dim] != 0 && (dim < added || !x.layout().cut_dims().contains(dim - added))) return false;
  }
  return true;
}

}  // namespace

double clip_grad_norm_(const std::vector<DTensor>& parameters, double max_norm,
                       const ClipOptions& options) {
  if (!(max_norm >= 0) || !(options.ord > 0)) {
    fail("{}: max_norm {} must be 0 or more, and ord {} above 0", kName, max_norm, options.ord);
  }
  if (parameters.empty()) return 0;
  reduce_gradients(parameters);
  // A slice of a root is another group on each rank, so several meshes meet on their roots.
  const DeviceMesh& first = parameters[0].mesh();
  const auto is_elsewhere = [&](const DTensor& x) {
    return &MeshState::of(x.mesh()) != &MeshState::of(first);
  };
  const bool several = std::ranges::any_of(parameters, is_elsewhere);
  const ModuleScope scope("(clipping)");
  const bool largest = std::isinf(options.ord);
  std::set<int> ranks;
  std::set<const MeshState*> meshes;
  std::set<const TensorState*> seen;
  std::vector<DTensor> grads;
  // It stays on the device, so that a GPU is waited for once.
  Tensor own = Tensor::zeros({1, 1, 1}, DType::float64, first.device());
  for (const DTensor& parameter : parameters) {
    const DeviceMesh mesh = several ? parameter.mesh().root() : first;
    if (meshes.insert(&MeshState::of(mesh)).second) {
      ranks.insert(mesh.ranks().begin(), mesh.ranks().end());
    }
    const DTensor grad = parameter.grad();
    if (!grad.defined() || !seen.insert(&state_of(parameter)).second) continue;
    grads.push_back(grad);
    const Tensor shard = shard_in(kName, grad, grad.layout().reduced());
    if (kernels(shard) == nullptr || !counts_here(grad, several)) continue;
    const Tensor term = local_term(shard, options.ord).to(own.device());
    own = local::map(largest ? MapOp::maximum : MapOp::add, DType::float64, {&own, &term});
  }
  if (!ranks.contains(first.world().rank())) {
    fail(
        "{}: rank {} is in no mesh of these parameters, such as {}, and cannot know their norm; "
        "ask is_member() first",
        kName, first.world().rank(), first);
  }

  const Scoped<std::string_view> serving(RankContext::current().current_op, kName);
  const Communicator group =
      several ? first.world().group({ranks.begin(), ranks.end()}) : first.communicator();
  // Ranks of different meshes may each pass the parameters that they have.
  uint64_t digest = 0;
  for (const DTensor& parameter : parameters) digest += several ? 0 : parameter.layout().hash();
  const Tensor total =
      checked_all_reduce(group, own, largest ? ReduceOp::max : ReduceOp::sum, digest).wait();
  if (total.device() == Device::meta) return 0;
  const double norm =
      largest ? total.item<double>() : std::pow(total.item<double>(), 1 / options.ord);
  // The small term is PyTorch's. NaN fails the test, and so reaches the gradients as it does there.
  const double factor = max_norm / (norm + 1e-6);
  if (factor >= 1) return norm;
  const NoGrad unrecorded;
  for (DTensor& grad : grads) grad *= factor;
  return norm;
}

}  // namespace tessera::nn
