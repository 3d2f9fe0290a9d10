#include "tessera/nn/clipping.h"

#include <cmath>
#include <map>
#include <set>

#include "tessera/autograd/backward.h"
#include "tessera/base/detail/scoped.h"
#include "tessera/collectives/detail/control.h"
#include "tessera/dtensor/detail/route.h"
#include "tessera/mesh/detail/common_mesh.h"
#include "tessera/mesh/detail/stage_mesh.h"
#include "tessera/nn/module.h"
#include "tessera/ops/detail/support.h"
#include "tessera/ops/in_place.h"
#include "tessera/tensor/cuda/device.h"

namespace tessera::nn {
namespace {

using namespace detail;

constexpr std::string_view kClippingName = "clip_grad_norm_";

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

/// The same for several, as a float64 [1, 1, 1] on `device`.
Tensor local_total(std::vector<Tensor> shards, double ord, Device device) {
  const bool largest = std::isinf(ord);
  const auto is_on_gpu = [](const Tensor& shard) { return shard.device() == Device::cuda; };
  if (device == Device::cuda && (largest || ord == 2) && std::ranges::all_of(shards, is_on_gpu)) {
    for (Tensor& shard : shards) shard = shard.contiguous();
    return detail::cuda::total_magnitude(shards, largest);
  }
  Tensor total = Tensor::zeros({1, 1, 1}, DType::float64, device);
  for (const Tensor& shard : shards) {
    const Tensor term = local_term(shard, ord).to(device);
    total = local::map(largest ? MapOp::maximum : MapOp::add, DType::float64, {&total, &term});
  }
  return total;
}

/// The blocks of memory of which only these tensors' shards have views, and those do not overlap.
/// A bucket of gradients is one, and so needs no copy before it is changed.
std::set<const Storage::Block*> blocks_held_only_by(const std::vector<DTensor>& tensors) {
  std::map<const Storage::Block*, std::multiset<std::pair<const std::byte*, int64_t>>> views;
  for (const DTensor& x : tensors) {
    const Tensor& shard = state_of(x).shard;
    if (shard.is_contiguous())
      views[shard.storage().block()].emplace(shard.bytes(), shard.nbytes());
  }
  std::set<const Storage::Block*> held;
  for (const auto& [block, stretches] : views) {
    const auto overlap = [](const auto& a, const auto& b) { return a.first + a.second > b.first; };
    if (!block->foreign && block->owners == std::ssize(stretches) &&
        std::ranges::adjacent_find(stretches, overlap) == stretches.end()) {
      held.insert(block);
    }
  }
  return held;
}

/// By a single float64, which the host reads only if it has it anyway.
void scale(std::vector<DTensor>& grads, const Tensor& factor) {
  const NoGrad unrecorded;
  if (factor.device() == Device::cpu) {
    if (factor.item<double>() == 1) return;
    for (DTensor& grad : grads) grad *= factor.item<double>();
    return;
  }
  const std::set<const Storage::Block*> held = blocks_held_only_by(grads);
  std::vector<Tensor> shards;
  for (DTensor& grad : grads) {
    TensorState& state = state_of(grad);
    if (state.shard.device() != Device::cuda || !grad.layout().pending().empty()) {
      grad *= wrap(factor.to(shard_device(grad.mesh())), grad.mesh(),
                   grid_of(grad.mesh()).scalar_layout);
    } else if (held.contains(state.shard.storage().block())) {
      note_write(state);
      shards.push_back(state.shard);
    } else {
      shards.push_back(writable_shard(grad));
    }
  }
  detail::cuda::scale_all(shards, factor);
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
  const Tensor norm = clip_grad_norm_async_(parameters, max_norm, options);
  return norm.device() == Device::meta ? 0 : norm.item<double>();
}

Tensor clip_grad_norm_async_(const std::vector<DTensor>& parameters, double max_norm,
                             const ClipOptions& options) {
  if (!(max_norm >= 0) || !(options.ord > 0)) {
    fail("{}: max_norm {} must be 0 or more, and ord {} above 0", kClippingName, max_norm,
         options.ord);
  }
  if (parameters.empty()) return Tensor::zeros({}, DType::float64);
  reduce_gradients(parameters);
  // A slice of a root is another group on each rank, so several meshes meet on their roots.
  const DeviceMesh& first = parameters[0].mesh();
  const auto is_elsewhere = [&](const DTensor& x) {
    return &MeshState::of(x.mesh()) != &MeshState::of(first) || stage_of(first) != nullptr;
  };
  const bool several = std::ranges::any_of(parameters, is_elsewhere);
  const ModuleScope scope("(clipping)");
  const bool largest = std::isinf(options.ord);
  std::set<int> ranks;
  std::set<const MeshState*> meshes;
  std::set<const TensorState*> seen;
  std::vector<DTensor> grads;
  std::vector<Tensor> counted;
  for (const DTensor& parameter : parameters) {
    // A pipeline's rank takes part even if its stages train nothing.
    const DeviceMesh mesh = several ? whole_mesh_of(parameter.mesh()).root() : first;
    if (meshes.insert(&MeshState::of(mesh)).second) {
      ranks.insert(mesh.ranks().begin(), mesh.ranks().end());
    }
    const DTensor grad = parameter.grad();
    if (!grad.defined() || !seen.insert(&state_of(parameter)).second) continue;
    grads.push_back(grad);
    const Tensor shard = shard_in(kClippingName, grad, grad.layout().reduced());
    if (kernels(shard) != nullptr && counts_here(grad, several)) counted.push_back(shard);
  }
  const Tensor own = local_total(std::move(counted), options.ord, first.device());
  if (!ranks.contains(first.world().rank())) {
    fail(
        "{}: rank {} is in no mesh of these parameters, such as {}, and cannot know their norm; "
        "ask is_member() first",
        kClippingName, first.world().rank(), first);
  }

  const Scoped<std::string_view> serving(RankContext::current().current_op, kClippingName);
  const Communicator group =
      several ? first.world().group({ranks.begin(), ranks.end()}) : first.communicator();
  // Ranks of different meshes may each pass the parameters that they have.
  uint64_t digest = 0;
  for (const DTensor& parameter : parameters) digest += several ? 0 : parameter.layout().hash();
  const Tensor total =
      checked_all_reduce(group, own, largest ? ReduceOp::max : ReduceOp::sum, digest).wait();
  if (total.device() == Device::meta) return total.reshape({});
  const auto with = [](MapOp op, const Tensor& x, double number) {
    const Tensor other = Tensor::full({}, number, DType::float64);
    return local::map(op, DType::float64, {&x, &other});
  };
  Tensor norm = (largest ? total : with(MapOp::pow, total, 1 / options.ord)).reshape({});
  // The small term is PyTorch's. NaN wins the minimum, and so reaches the gradients as it does
  // there.
  const Tensor limit = Tensor::full({}, max_norm, DType::float64, norm.device());
  const Tensor padded = with(MapOp::add, norm, 1e-6);
  scale(grads, with(MapOp::minimum, local::map(MapOp::div, DType::float64, {&limit, &padded}), 1));
  return norm;
}

}  // namespace tessera::nn
