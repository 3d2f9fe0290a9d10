#include "tessera/tensor/detail/local_groups.h"

namespace tessera::detail::local {
namespace {

/// As a batch of one.
Tensor rows_of(const Tensor& x, Run rows) {
  return x.narrow(0, rows.begin, rows.size()).expand({1, rows.size(), x.size(1)});
}

void multiply_groups(const Tensor& x, const Tensor& matrices, std::span<const RowGroup> groups,
                     bool adds, const Tensor& out) {
  const Kernels* run = kernels(out);
  if (run == nullptr || groups.empty() || x.size(1) == 0) return;
  std::vector<MatrixProduct> products;
  products.reserve(groups.size());
  for (const auto& [rows, matrix] : groups) {
    products.push_back({rows_of(x, rows), matrices.narrow(0, matrix, 1),
                        out.narrow(0, rows.begin, rows.size()).reshape({1, rows.size(), -1})});
  }
  run->grouped_gemm(products, adds);
}

}  // namespace

std::vector<RowGroup> groups_of(const std::vector<int64_t>& sizes) {
  std::vector<RowGroup> groups;
  int64_t end = 0;
  for (int64_t matrix = 0; matrix < std::ssize(sizes); ++matrix) {
    end += sizes[matrix];
    if (sizes[matrix] > 0) groups.push_back({{end - sizes[matrix], end}, matrix});
  }
  return groups;
}

Tensor grouped_matmul(const Tensor& x, const Tensor& matrices, std::span<const RowGroup> groups) {
  int64_t covered = 0;
  for (const RowGroup& group : groups) covered += group.rows.size();
  const Shape shape = {x.size(0), matrices.size(2)};
  const DType dtype = promote_types(x.dtype(), matrices.dtype());
  Tensor out = covered == x.size(0) && x.size(1) > 0 ? Tensor::empty(shape, dtype, x.device())
                                                     : Tensor::zeros(shape, dtype, x.device());
  multiply_groups(x, matrices, groups, false, out);
  return out;
}

void add_grouped_matmul(Tensor& total, const Tensor& x, const Tensor& matrices,
                        std::span<const RowGroup> groups) {
  total.mutable_bytes();
  multiply_groups(x, matrices, groups, true, total);
}

void grouped_outer(const Tensor& a, const Tensor& b, std::span<const RowGroup> groups, bool adds,
                   const Tensor& out) {
  const Kernels* run = kernels(out);
  if (run == nullptr) return;
  std::vector<MatrixProduct> products;
  std::vector<bool> has_rows(out.size(0));
  for (const auto& [rows, matrix] : groups) {
    products.push_back(
        {rows_of(a, rows).transpose(1, 2), rows_of(b, rows), out.narrow(0, matrix, 1)});
    has_rows[matrix] = true;
  }
  for (int64_t matrix = 0; !adds && matrix < out.size(0); ++matrix) {
    if (!has_rows[matrix]) run->fill(0, out.narrow(0, matrix, 1));
  }
  if (!products.empty()) run->grouped_gemm(products, adds);
}

std::vector<int64_t> assume_even_load(int64_t total, int64_t count) {
  RankContext::current().state<AssumedLoad>().is_even = true;
  std::vector<int64_t> sizes(count);
  for (int64_t i = 0; i < count; ++i) sizes[i] = total / count + (i < total % count ? 1 : 0);
  return sizes;
}

}  // namespace tessera::detail::local
