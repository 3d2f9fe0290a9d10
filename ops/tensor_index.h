#pragma once

// Python's x[...], written as in libtorch:
//
//   using namespace tessera::indexing;
//   x.index({0, Slice(1, None), Ellipsis, rows})     // x[0, 1:, ..., rows]
//   x.index_put_({mask}, 0)                          // x[mask] = 0
//
// What is read is a value of its own, so writing to it never changes `x`.

#include <concepts>
#include <optional>
#include <variant>
#include <vector>

#include "tessera/ops/arguments.h"

namespace tessera::indexing {

/// A new dim of extent 1, or in a `Slice` a bound that is left out.
inline constexpr std::nullopt_t None = std::nullopt;

/// All the dims that the other indices leave.
struct EllipsisType {};
inline constexpr EllipsisType Ellipsis;

/// start:stop:step, with a step of 1 or more.
struct Slice {
  explicit Slice(std::optional<int64_t> start = {}, std::optional<int64_t> stop = {},
                 std::optional<int64_t> step = {})
      : start(start), stop(stop), step(step.value_or(1)) {}

  std::optional<int64_t> start;
  std::optional<int64_t> stop;
  int64_t step;
};

/// One of the things between the commas. Numbers and the elements of an integer tensor count from
/// the end if they are negative. A bool tensor is a mask for as many dims as it has.
class Index {
 public:
  struct NewDim {};
  using Value = std::variant<NewDim, EllipsisType, int64_t, Slice, DTensor>;

  Index(std::nullopt_t /*none*/) : value_(NewDim()) {}
  Index(EllipsisType all) : value_(all) {}
  /// "...", which means `Ellipsis`.
  Index(const char* dots);
  template <std::integral T>
    requires(!std::same_as<T, bool>)
  Index(T index) : value_(static_cast<int64_t>(index)) {}
  Index(const Slice& slice) : value_(slice) {}
  Index(const DTensor& tensor) : value_(tensor) {}

  const Value& value() const { return value_; }

 private:
  Value value_;
};

}  // namespace tessera::indexing

namespace tessera {

struct IndexPutOptions {
  /// Adds the values, so an index that stands twice counts twice. Otherwise the later one wins.
  bool accumulate = false;
};
/// x[indices] = values, which are converted to the dtype of `x` and broadcast. The first changes
/// `x` in place, and the second gives a new tensor.
DTensor& index_put_(DTensor& x, const std::vector<indexing::Index>& indices,
                    const TensorOrScalar& values, const IndexPutOptions& options = {});
DTensor index_put(const DTensor& x, const std::vector<indexing::Index>& indices,
                  const TensorOrScalar& values, const IndexPutOptions& options = {});

namespace detail {
/// `x.index(indices)`. No function is called `index`, since the C library has one.
DTensor read_at(const DTensor& x, const std::vector<indexing::Index>& indices);
}  // namespace detail

}  // namespace tessera
