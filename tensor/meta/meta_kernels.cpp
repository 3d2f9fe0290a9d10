#include "tessera/tensor/meta/meta_kernels.h"

#include <array>
#include <cmath>
#include <optional>

#include "tessera/base/detail/events.h"
#include "tessera/base/detail/format.h"
#include "tessera/tensor/detail/fused_kernels.h"
#include "tessera/tensor/detail/kernels.h"
#include "tessera/tensor/detail/region.h"
#include "tessera/tensor/detail/widened_blocks.h"

namespace tessera::detail {
namespace {

/// A broadcast element is read once.
double bytes_of(const Tensor& x) {
  if (!x.defined()) return 0;
  auto bytes = static_cast<double>(item_size(x.dtype()));
  for (int dim = 0; dim < x.ndim(); ++dim) {
    if (x.strides()[dim] != 0) bytes *= static_cast<double>(x.shape()[dim]);
  }
  return bytes;
}

template <class... Tensors>
double bytes_of(const Tensor& first, const Tensor& second, const Tensors&... others) {
  return bytes_of(first) + bytes_of(second, others...);
}

void count(const KernelEvent& kernel) { emit(&EventSink::on_kernel, kernel); }

template <class... Tensors>
void touch(const Tensors&... tensors) {
  count({bytes_of(tensors...)});
}

void pass_over(int64_t elements, DType dtype, size_t passes) {
  count({static_cast<double>(elements * item_size(dtype)) * static_cast<double>(passes)});
}

/// The pairs of a query and a key that the causal mask and the window leave, over all heads.
double visible_pairs(const AttentionProblem& problem) {
  const std::span<const int64_t> keys = problem.key_positions;
  // Both ends of a query's reach only go up.
  auto first = keys.begin();
  auto last = keys.begin();
  int64_t pairs = 0;
  for (const int64_t position : problem.query_positions) {
    const Run reach = problem.mask.reach(position);
    while (first != keys.end() && *first < reach.begin) ++first;
    while (last != keys.end() && *last < reach.end) ++last;
    pairs += std::max<int64_t>(last - first, 0);
  }
  return static_cast<double>(pairs) * static_cast<double>(problem.q.size(0) * problem.q.size(1));
}

/// Each score reads its own element of a bias and a mask, and backward adds to one.
double bytes_for_a_score(const ScoreChanges& changes) {
  const auto item = [](const Tensor& x) { return x.defined() ? item_size(x.dtype()) : 0; };
  return static_cast<double>(item(changes.bias) + item(changes.mask) + 2 * item(changes.grad_bias));
}

void count_updates(std::span<const Update> updates) {
  double bytes = 0;
  for (const Update& update : updates) {
    bytes += bytes_of(update.parameter) * static_cast<double>(3 + 2 * update.moments.size());
  }
  count({bytes});
}

class MetaKernels final : public Kernels, public FusedKernels {
 public:
  explicit MetaKernels(bool keeps_halves) : keeps_halves_(keeps_halves) {}

  void copy(const Tensor& from, const Tensor& out) const override { touch(from, out); }
  void fill(Scalar, const Tensor& out) const override { touch(out); }
  void pack(const Region& from, int64_t, int64_t count, std::byte*) const override {
    pass_over(count, from.tensor().dtype(), 2);
  }
  void unpack(const std::byte*, const Region& out, int64_t, int64_t count) const override {
    pass_over(count, out.tensor().dtype(), 2);
  }
  void map(MapOp, DType, std::span<const Tensor* const> inputs, const Tensor& out) const override {
    double bytes = bytes_of(out);
    for (const Tensor* x : inputs) bytes += bytes_of(*x);
    count({bytes});
  }
  void combine(ReduceOp, DType dtype, std::span<const std::byte* const> terms, int64_t count,
               std::byte*) const override {
    pass_over(count, dtype, terms.size() + 1);
  }
  void reduce(ReduceOp, Scalar, const Tensor& x, const Tensor& out) const override {
    touch(x, out);
  }
  void scan(MapOp, const Tensor& x, const Tensor& out) const override { touch(x, out); }
  void sort(const Tensor& x, bool, const Tensor& out) const override { touch(x, out); }
  void search(const Tensor&, const Tensor& values, SearchOrder, const Tensor& out) const override {
    touch(values, out);
  }
  void locate(std::string_view, const Tensor& indices, const Runs&, int64_t,
              const Tensor& out) const override {
    touch(indices, out);
  }
  void gather(const Tensor&, const Tensor& positions, const Tensor& out) const override {
    touch(positions, out, out);
  }
  void scatter(const Tensor& source, const Tensor& positions, std::optional<ReduceOp>,
               const Tensor&) const override {
    touch(positions, source, source);
  }
  void reduce_bags(const Bags& bags, const Tensor& out) const override {
    touch(bags.positions, out);
    pass_over(bags.positions.numel() * bags.table.size(1), bags.table.dtype(), 1);
  }
  void gemm(const Tensor& a, const Tensor& b, bool adds, const Tensor& out) const override {
    // The CPU multiplies wide copies, a block at a time.
    const auto widened = [this](const Tensor& x) {
      const DType wide = operand_type(x.dtype());
      if (wide == x.dtype()) return Tensor();
      count({bytes_of(x) + static_cast<double>(x.numel() * item_size(wide))});
      const int64_t block =
          std::min(x.size(1), kSideOfWidenedBlock) * std::min(x.size(2), kSideOfWidenedBlock);
      return Tensor::empty({std::min(x.size(0) * block, kSideOfWidenedBlock * kSideOfWidenedBlock)},
                           wide, Device::meta);
    };
    const std::array copies = {widened(out), widened(a), widened(b)};
    count({bytes_of(a, b, out) + (adds ? bytes_of(out) : 0),
           2 * static_cast<double>(out.numel()) * static_cast<double>(a.size(2)),
           promote_types(a.dtype(), b.dtype())});
  }
  void grouped_gemm(std::span<const MatrixProduct> products, bool adds) const override {
    KernelEvent all{0, 0, promote_types(products[0].a.dtype(), products[0].b.dtype())};
    for (const auto& [a, b, out] : products) {
      all.bytes += bytes_of(a, b, out) + (adds ? bytes_of(out) : 0);
      all.flops += 2 * static_cast<double>(out.numel()) * static_cast<double>(a.size(2));
    }
    count(all);
  }
  void fft(const Tensor& x, bool /*inverse*/, double /*scale*/, const Tensor& out) const override {
    count({bytes_of(x, out), 5 * static_cast<double>(x.numel()) * std::log2(x.size(1)),
           real_type(x.dtype())});
  }
  void random(const Distribution&, GeneratorState, const Shape&, const Selection&,
              const Tensor& out) const override {
    touch(out);
  }
  DType operand_type(DType dtype) const override {
    return keeps_halves_ && is_floating(dtype) ? dtype : compute_type(dtype);
  }
  const FusedKernels& fused() const override { return *this; }

  void norm(const NormProblem& problem, const Tensor&, const Tensor& out) const override {
    touch(problem.x, out);
  }
  void norm_backward(const NormProblem& problem, const Tensor& grad, const Tensor& grad_x,
                     const Tensor&) const override {
    touch(problem.x, grad, grad_x);
  }
  void softmax(const Tensor& x, bool, const Tensor& out) const override { touch(x, out); }
  void softmax_backward(const Tensor& y, const Tensor& grad, bool,
                        const Tensor& out) const override {
    touch(y, grad, out);
  }
  void sum_exponentials(const Tensor& x, const Tensor&, const Tensor& out) const override {
    touch(x, out);
  }
  void cross_entropy_backward(const CrossEntropyGradient& problem,
                              const Tensor& out) const override {
    touch(problem.logits, out);
  }
  void rotate(const Tensor& x, const Tensor&, const Tensor&, bool,
              const Tensor& out) const override {
    touch(x, out);
  }
  void quantized_product(const Tensor& x, const QuantizedRows& rows,
                         const Tensor& out) const override {
    touch(x, rows.codes, rows.scales, out);
  }
  void dequantize(const QuantizedRows& rows, const Tensor& out) const override {
    touch(rows.codes, rows.scales, out);
  }
  void attention(const AttentionProblem& problem, const Tensor& out, const Tensor&) const override {
    const auto depths = static_cast<double>(problem.q.size(3) + problem.v.size(3));
    const double pairs = visible_pairs(problem);
    count({bytes_of(problem.q, problem.k, problem.v, out) +
               pairs * bytes_for_a_score(problem.changes),
           2 * depths * pairs, problem.q.dtype(), true});
  }
  void attention_backward(const AttentionProblem& problem, const Tensor& out, const Tensor&,
                          const Tensor& grad, const Tensor& grad_q, const Tensor& grad_k,
                          const Tensor& grad_v) const override {
    // The scores again and the gradients of q and k; those of the weights and of v.
    const auto depths = static_cast<double>(3 * problem.q.size(3) + 2 * problem.v.size(3));
    const double pairs = visible_pairs(problem);
    count({bytes_of(problem.q, problem.k, problem.v, out, grad, grad_q, grad_k, grad_v) +
               pairs * bytes_for_a_score(problem.changes),
           2 * depths * pairs, problem.q.dtype(), true});
  }
  void adamw(const AdamWStep&, std::span<const Update> updates) const override {
    count_updates(updates);
  }
  void sgd(const SgdStep&, std::span<const Update> updates) const override {
    count_updates(updates);
  }

 private:
  bool keeps_halves_;
};

using Counting = std::optional<MetaKernels>;

}  // namespace

void count_meta_kernels(Device device) {
  RankContext::current().state<Counting>().emplace(device == Device::cuda);
}

void refuse_meta_values(std::string_view op, const Shape& shape) {
  fail("{}: a tensor of shape {} on the meta device has no values{}", op, shape,
       RankContext::current().is_dry_run
           ? ", and a dry run has no others; to go on past this, ask world.is_dry_run() first"
           : "");
}

const Kernels* meta_kernels() {
  const Counting& counting = RankContext::current().state<Counting>();
  return counting ? &*counting : nullptr;
}

}  // namespace tessera::detail
