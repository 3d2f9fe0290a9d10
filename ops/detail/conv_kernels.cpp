#include "tessera/ops/detail/conv_kernels.h"

#include <numeric>

#include "tessera/ops/detail/sliding.h"
#include "tessera/tensor/detail/local_correlation.h"

namespace tessera::detail {
namespace {

/// A tile takes an eighth of the shard, within these bounds. The CPU's is to stay in the cache.
constexpr int64_t kLeastTileBytes = int64_t{128} << 10;
constexpr int64_t kMostCpuTileBytes = int64_t{4} << 20;
constexpr int64_t kMostGpuTileBytes = int64_t{256} << 20;

/// Walks over a tensor that has an element for each window of `source`.
class TiledWindows {
 public:
  using Visit = std::function<void(const Tensor& read, const Tensor& tile)>;

  TiledWindows(const HaloedOperand& source, const local::Correlation& how, const Tensor& weights,
               int64_t shard_bytes, Visit visit)
      : source_(source), how_(how), weights_(weights), visit_(std::move(visit)) {
    const int64_t most = weights.device() == Device::cpu ? kMostCpuTileBytes : kMostGpuTileBytes;
    // Each tile reads all the weights.
    budget_ = std::max(std::clamp(shard_bytes / 8, kLeastTileBytes, most), 2 * weights.nbytes());
  }

  /// The first window starts at the global indices `starts`.
  void run(const Tensor& elements, const Shape& starts) const {
    Halo::Box box = source_.window();
    for (int i = 0; i < starts.size(); ++i) box[kConvLeadingDims + i].begin = starts[i];
    divide(elements, box);
  }

 private:
  void divide(const Tensor& tile, Halo::Box box) const {
    int64_t read = tile.size(0) * tile.size(1) * weights_.size(2);
    // The batch goes first, and the last dim, along which memory runs, last.
    int longest = 0;
    int64_t most = tile.size(0) > 1 ? INT64_MAX : 0;
    for (int dim = kConvLeadingDims; dim < tile.ndim(); ++dim) {
      const int i = dim - kConvLeadingDims;
      box[dim].end = box[dim].begin + (tile.size(dim) - 1) * how_.stride[i] +
                     (weights_.size(dim) - 1) * how_.dilation[i] + 1;
      read *= box[dim].size();
      const int64_t length = tile.size(dim) * (dim + 1 < tile.ndim() ? 32 : 1);
      if (tile.size(dim) > 1 && length > most) std::tie(longest, most) = std::pair(dim, length);
    }
    const bool copies = local::copies_windows(weights_.dtype(), weights_.device());
    const int64_t columns =
        copies ? tile.numel() / tile.size(2) * numel(weights_.shape().slice(2, tile.ndim())) : read;
    if (most == 0 || (read + columns + tile.numel()) * item_size(weights_.dtype()) <= budget_)
      return visit_(source_.read(box), tile);
    const int64_t half = ceil_div(tile.size(longest), 2);
    Halo::Box rest = box;
    rest[longest].begin += longest == 0 ? half : half * how_.stride[longest - kConvLeadingDims];
    box[0].end = longest == 0 ? rest[0].begin : box[0].end;
    divide(tile.narrow(longest, 0, half), box);
    divide(tile.narrow(longest, half, tile.size(longest) - half), rest);
  }

  const HaloedOperand& source_;
  const local::Correlation& how_;
  const Tensor& weights_;
  Visit visit_;
  int64_t budget_;
};

Shape window_starts(const HaloedOperand& source) {
  Shape starts;
  for (const Run run : std::span(source.window()).subspan(kConvLeadingDims))
    starts.push_back(run.begin);
  return starts;
}

void correlate_in_tiles(const Call& call, const HaloedOperand& source,
                        const local::Correlation& how, const Tensor& weights, const Shape& starts,
                        const Tensor& out) {
  const Kernels* run = kernels(out);
  if (run == nullptr) return;
  const Tensor w = weights.to(run->operand_type(weights.dtype())).contiguous();
  TiledWindows(source, how, w, call[0].nbytes(), [&](const Tensor& read, const Tensor& tile) {
    local::correlate(how, read, w, tile);
  }).run(out, starts);
}

/// The indices of x that are equal modulo the stride meet the same taps, so each such phase is a
/// plain correlation of y with those taps reversed. With a stride of 2 and three taps, the even
/// indices 2i get y[i - 1] * w[2] + y[i] * w[0], and the odd ones y[i] * w[1].
struct Phase {
  /// False if no tap meets it.
  bool narrow(int i, int64_t offset, int64_t first_index, const ConvGeometry& geometry) {
    const int dim = kConvLeadingDims + i;
    const int64_t stride = geometry.stride[i];
    const int64_t dilation = geometry.dilation[i];
    const int64_t position = first_index + offset + geometry.padding[i];
    out = out.narrow(dim, offset, ceil_div(out.size(dim) - offset, stride), stride);
    int64_t last = geometry.w[i] - 1;
    while (last >= 0 && (position - last * dilation) % stride != 0) --last;
    if (last < 0) return false;
    const int64_t common = std::gcd(stride, dilation);
    weights = weights.narrow(dim, last, last / (stride / common) + 1, -stride / common);
    how.stride.push_back(1);
    how.dilation.push_back(dilation / common);
    starts.push_back((position - last * dilation) / stride);
    return true;
  }

  Tensor out;
  Tensor weights;
  local::Correlation how = {};
  Shape starts = {};
};

}  // namespace

Tensor conv_y(const Call& call, const ConvGeometry& geometry) {
  const HaloedOperand x(call, 0);
  if (call[1].numel() == 0) return Tensor::zeros(call.shape(), call.dtype(), call.device());
  Tensor y = call.empty();
  correlate_in_tiles(call, x, {geometry.stride, geometry.dilation}, call[1], window_starts(x), y);
  return y;
}

Tensor conv_x(const Call& call, const ConvGeometry& geometry) {
  const HaloedOperand y(call, 0);
  if (call[1].numel() == 0 || numel(call.shape()) == 0)
    return Tensor::zeros(call.shape(), call.dtype(), call.device());
  Shape phases;
  for (int i = 0; i < geometry.x.size(); ++i)
    phases.push_back(std::min(geometry.stride[i], call.shape()[kConvLeadingDims + i]));
  const bool may_have_gaps = numel(geometry.stride) > 1;
  Tensor x =
      may_have_gaps ? Tensor::zeros(call.shape(), call.dtype(), call.device()) : call.empty();
  Coordinate offsets = Shape::filled(phases.size(), 0);
  do {
    Phase phase{x, call[1].transpose(1, 2)};
    bool has_taps = true;
    for (int i = 0; has_taps && i < phases.size(); ++i)
      has_taps = phase.narrow(i, offsets[i], call.indices(i).first(), geometry);
    if (has_taps) correlate_in_tiles(call, y, phase.how, phase.weights, phase.starts, phase.out);
  } while (advance(offsets, phases));
  return x;
}

Tensor conv_w(const Call& call, const ConvGeometry& geometry) {
  const HaloedOperand x(call, 0);
  Tensor w = Tensor::zeros(call.shape(), call.dtype(), call.device());
  if (kernels(w) == nullptr || call[1].numel() == 0) return w;
  const local::Correlation how{geometry.stride, geometry.dilation};
  TiledWindows(x, how, w, call[0].nbytes(), [&](const Tensor& read, const Tensor& tile) {
    local::add_weight_gradient(how, read, tile, w);
  }).run(call[1], window_starts(x));
  return w;
}

}  // namespace tessera::detail
