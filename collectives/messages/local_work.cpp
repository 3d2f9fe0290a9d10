#include "tessera/collectives/messages/local_work.h"

#include <algorithm>
#include <array>

#include "tessera/tensor/cpu/rows.h"
#include "tessera/tensor/cpu/streaming.h"
#include "tessera/tensor/detail/kernels.h"

namespace tessera::detail {
namespace {

struct alignas(64) Scratch : std::array<std::byte, 8192> {};

template <class T>
void divide_values(std::byte* values, int64_t count, int divisor) {
  for (T& value : std::span(reinterpret_cast<T*>(values), count)) value /= static_cast<T>(divisor);
}

/// Reduces terms of a floating dtype into `total`, in their compute type.
void combine_unrounded(ReduceOp op, DType dtype, std::span<const std::byte*> terms, int64_t count,
                       std::byte* total) {
  if (!is_half(dtype)) return cpu_kernels().combine(op, dtype, terms, count, total);
  cpu::convert(terms[0], dtype, 1, total, DType::float32, 1, count);
  Scratch wide;
  for (const std::byte* term : terms.subspan(1)) {
    cpu::convert(term, dtype, 1, wide.data(), DType::float32, 1, count);
    const std::array<const std::byte*, 2> pair = {total, wide.data()};
    cpu_kernels().combine(op, DType::float32, pair, count, total);
  }
}

}  // namespace

void combine_terms(const Combination& how, std::span<const std::byte*> terms, const Region& target,
                   int64_t first, int64_t count) {
  const DType out = target.tensor().dtype();
  const bool is_partial_mean = how.op == ReduceOp::avg && how.members != std::ssize(terms);
  const ReduceOp op = is_partial_mean ? ReduceOp::sum : how.op;
  const bool divides = is_partial_mean && how.members > 0;
  const bool is_plain = out == how.dtype && !divides;
  if (is_plain && target.tensor().nbytes() < cpu::kStreamedBytes) {
    return cpu_kernels().combine(op, out, terms, count, target.base() + first * item_size(out));
  }
  const DType compute = compute_type(how.dtype);
  Scratch total;
  Scratch rounded;
  const int64_t each = std::ssize(total) / std::max(item_size(compute), item_size(out));
  for (int64_t done = 0; done < count; done += each) {
    const int64_t now = std::min(each, count - done);
    if (is_plain) {
      cpu_kernels().combine(op, out, terms, now, rounded.data());
    } else {
      combine_unrounded(op, how.dtype, terms, now, total.data());
      const int64_t reals = is_complex(compute) ? 2 * now : now;
      if (divides && real_type(compute) == DType::float32)
        divide_values<float>(total.data(), reals, how.members);
      if (divides && real_type(compute) == DType::float64)
        divide_values<double>(total.data(), reals, how.members);
      cpu::convert(total.data(), compute, 1, rounded.data(), out, 1, now);
    }
    // Into a large tensor, unpacking writes past the caches.
    cpu_kernels().unpack(rounded.data(), target, first + done, now);
    for (const std::byte*& term : terms) term += now * item_size(how.dtype);
  }
}

void run_copy(const Copy& copy) {
  const auto& [from, to] = copy;
  if (to.numel() == 0) return;
  if (from.is_dense() || to.is_dense()) return copy_region(from, to);
  Scratch packed;
  const int64_t each = std::ssize(packed) / item_size(to.tensor().dtype());
  for (int64_t first = 0; first < to.numel(); first += each) {
    const int64_t count = std::min(each, to.numel() - first);
    cpu_kernels().pack(from, first, count, packed.data());
    cpu_kernels().unpack(packed.data(), to, first, count);
  }
}

}  // namespace tessera::detail
