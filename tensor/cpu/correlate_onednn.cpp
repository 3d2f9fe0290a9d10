#include <algorithm>
#include <vector>

#include "tessera/tensor/cpu/correlate.h"
#include "tessera/tensor/cpu/onednn.h"
#include "tessera/tensor/cpu/parallel.h"
#include "tessera/tensor/detail/kernels.h"

namespace tessera::detail::cpu {
namespace {

using Extents = dnnl::memory::dims;
using Format = dnnl::memory::desc;

constexpr auto kFloat = dnnl::memory::data_type::f32;

/// Version 3 takes the arguments that version 2 has in a descriptor of its own.
template <class Primitive, class... Arguments>
typename Primitive::primitive_desc choose_kernel(
    const dnnl::engine& engine, const dnnl::primitive_attr& attributes,
    const dnnl::convolution_forward::primitive_desc* forward, const Arguments&... arguments) {
  constexpr bool kIsForward = std::is_same_v<Primitive, dnnl::convolution_forward>;
#if DNNL_VERSION_MAJOR >= 3
  if constexpr (kIsForward) {
    return {engine, arguments..., attributes, true};
  } else {
    return {engine, arguments..., *forward, attributes, true};
  }
#else
  const typename Primitive::desc problem(arguments...);
  if constexpr (kIsForward) {
    return {problem, attributes, engine, true};
  } else {
    return {problem, attributes, engine, *forward, true};
  }
#endif
}

Extents extents_of(const Shape& values) { return {values.begin(), values.end()}; }

/// From [n, g, c, spatial...] to [n, g * c, spatial...], as a view if the strides allow it.
Tensor with_merged_groups(const Tensor& x) {
  Shape shape = x.shape();
  shape[2] *= shape[1];
  shape.erase(1);
  return x.reshape(shape);
}

Tensor without_single_group(const Tensor& w) {
  return w.size(0) == 1 ? w.reshape(w.shape().slice(1, w.ndim())) : w;
}

/// Whether each dim steps over all that the later ones span.
bool is_row_major(const Tensor& x) {
  int64_t span = 1;
  for (int dim = x.ndim() - 1; dim >= 0; --dim) {
    if (x.size(dim) == 1) continue;
    if (x.strides()[dim] < span) return false;
    span = x.strides()[dim] * x.size(dim);
  }
  return true;
}

/// One tile's convolution. Operands are copied to the layouts that oneDNN chooses, and its caches
/// keep the code that it has generated.
class DirectCorrelation {
 public:
  DirectCorrelation(const local::Correlation& how, const Tensor& x, const Tensor& w,
                    const Tensor& y)
      : threads_(threads_for(y.numel() * (w.numel() / w.size(0) / w.size(1)) / 16)),
        x_(with_merged_groups(x)),
        w_(without_single_group(w)),
        y_(with_merged_groups(y)),
        stride_(extents_of(how.stride)),
        gaps_(extents_of(how.dilation)),
        padding_(stride_.size()) {
    for (int64_t& gap : gaps_) --gap;
    attributes_.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  }

  bool make_y() {
    const auto kernel = forward();
    if (!is_fast(kernel)) return false;
    dnnl::memory y = buffer(kernel.dst_desc());
    dnnl::convolution_forward(kernel).execute(
        stream_, {{DNNL_ARG_SRC, copy_of(x_, kernel.src_desc())},
                  {DNNL_ARG_WEIGHTS, copy_of(w_, kernel.weights_desc())},
                  {DNNL_ARG_DST, y},
                  {DNNL_ARG_SCRATCHPAD, buffer(kernel.scratchpad_desc())}});
    reorder(y, view_of(y_));
    return true;
  }

  bool make_w() {
    const auto hint = forward();
    if (!hint) return false;
    const auto kernel = choose_kernel<dnnl::convolution_backward_weights>(
        onednn_engine(), attributes_, &hint, dnnl::algorithm::convolution_direct, any_format(x_),
        any_format(w_), any_format(y_), stride_, gaps_, padding_, padding_);
    if (!is_fast(kernel)) return false;
    dnnl::memory w = buffer(kernel.diff_weights_desc());
    dnnl::convolution_backward_weights(kernel).execute(
        stream_, {{DNNL_ARG_SRC, copy_of(x_, kernel.src_desc())},
                  {DNNL_ARG_DIFF_DST, copy_of(y_, kernel.diff_dst_desc())},
                  {DNNL_ARG_DIFF_WEIGHTS, w},
                  {DNNL_ARG_SCRATCHPAD, buffer(kernel.scratchpad_desc())}});
    reorder(w, view_of(w_));
    return true;
  }

 private:
  static Format any_format(const Tensor& x) {
    return {extents_of(x.shape()), kFloat, dnnl::memory::format_tag::any};
  }

  /// The stride of a dim with one index may be anything, but oneDNN wants one that rules out
  /// overlap.
  static dnnl::memory view_of(const Tensor& x) {
    Extents strides = extents_of(x.strides());
    for (int dim = x.ndim() - 1; dim >= 0; --dim) {
      if (x.size(dim) == 1)
        strides[dim] = dim + 1 < x.ndim() ? strides[dim + 1] * x.size(dim + 1) : 1;
    }
    return {Format(extents_of(x.shape()), kFloat, strides), onednn_engine(), output_bytes(x)};
  }

  dnnl::convolution_forward::primitive_desc forward() const {
    return choose_kernel<dnnl::convolution_forward>(
        onednn_engine(), attributes_, nullptr, dnnl::prop_kind::forward_training,
        dnnl::algorithm::convolution_direct, any_format(x_), any_format(w_), any_format(y_),
        stride_, gaps_, padding_, padding_);
  }

  dnnl::memory buffer(const Format& format) {
    const auto bytes = static_cast<int64_t>(format.get_size());
    return {format, onednn_engine(),
            output_bytes(buffers_.emplace_back(Tensor::empty({bytes}, DType::uint8)))};
  }

  dnnl::memory copy_of(const Tensor& x, const Format& format) {
    const dnnl::memory copy = buffer(format);
    reorder(view_of(is_row_major(x) ? x : buffers_.emplace_back(x.clone())), copy);
    return copy;
  }

  void reorder(dnnl::memory from, dnnl::memory to) {
    dnnl::reorder(from, to).execute(stream_, from, to);
    stream_.wait();
  }

  OnednnThreads threads_;
  Tensor x_;
  Tensor w_;
  Tensor y_;
  Extents stride_;
  Extents gaps_;
  Extents padding_;
  dnnl::primitive_attr attributes_;
  dnnl::stream stream_{onednn_engine()};
  std::vector<Tensor> buffers_;
};

}  // namespace

bool has_direct_correlation() { return true; }

bool correlate_directly(const local::Correlation& how, const Tensor& x, const Tensor& w,
                        const Tensor& y) {
  if (is_row_major(y) && with_merged_groups(y).bytes() == y.bytes())
    return DirectCorrelation(how, x, w, y).make_y();
  const Tensor dense = Tensor::empty(y.shape());
  if (!DirectCorrelation(how, x, w, dense).make_y()) return false;
  cpu_kernels().copy(dense, y);
  return true;
}

bool correlate_for_weights_directly(const local::Correlation& how, const Tensor& x,
                                    const Tensor& grad_y, const Tensor& grad_w) {
  return DirectCorrelation(how, x, grad_w, grad_y).make_w();
}

}  // namespace tessera::detail::cpu
