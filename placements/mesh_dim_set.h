#pragma once

#include <bit>
#include <cstdint>
#include <utility>

#include "tessera/base/shape.h"

namespace tessera {

/// The engine's search grows with the power of this.
constexpr int kMaxMeshDims = 8;

/// A set of mesh dims.
class MeshDimSet {
 public:
  MeshDimSet() = default;

  /// Every dim of a mesh that has `ndim`.
  static MeshDimSet all(int ndim) { return MeshDimSet((1U << ndim) - 1); }
  static MeshDimSet of(int dim) { return MeshDimSet(1U << dim); }
  static MeshDimSet of(const Dims& dims) {
    MeshDimSet set;
    for (const int dim : dims) set |= of(dim);
    return set;
  }

  bool empty() const { return bits_ == 0; }
  int size() const { return std::popcount(bits_); }
  bool contains(int dim) const { return (bits_ >> dim & 1U) != 0; }
  bool contains(MeshDimSet other) const { return (other - *this).empty(); }
  uint32_t bits() const { return bits_; }
  /// In ascending order.
  Dims list() const {
    Dims dims;
    for (uint32_t rest = bits_; rest != 0; rest &= rest - 1) dims.push_back(std::countr_zero(rest));
    return dims;
  }

  friend MeshDimSet operator|(MeshDimSet a, MeshDimSet b) { return MeshDimSet(a.bits_ | b.bits_); }
  friend MeshDimSet operator&(MeshDimSet a, MeshDimSet b) { return MeshDimSet(a.bits_ & b.bits_); }
  friend MeshDimSet operator-(MeshDimSet a, MeshDimSet b) { return MeshDimSet(a.bits_ & ~b.bits_); }
  MeshDimSet& operator|=(MeshDimSet other) { return *this = *this | other; }
  bool operator==(const MeshDimSet&) const = default;

 private:
  explicit MeshDimSet(uint32_t bits) : bits_(bits) {}

  uint32_t bits_ = 0;
};

namespace detail {

/// The number of ranks in a group along `dims`.
inline int64_t group_size(const Shape& mesh_shape, MeshDimSet dims) {
  return numel(pick(mesh_shape, dims.list()));
}

/// Where `at` stands in its group along `order`, whose first dim varies slowest.
inline int position_along(const Shape& mesh_shape, const Dims& order, const Coordinate& at) {
  return static_cast<int>(ravel(pick(at, order), pick(mesh_shape, order)));
}
inline int position_along(const Shape& mesh_shape, MeshDimSet dims, const Coordinate& at) {
  return position_along(mesh_shape, dims.list(), at);
}

/// Calls `visit(at)` for the coordinates that differ from `at` only in `dims`, in row-major order.
template <class Visit>
void for_each_along(const Shape& mesh_shape, MeshDimSet dims, Coordinate at, const Visit& visit) {
  const Dims varied = dims.list();
  for (const int dim : varied) at[dim] = 0;
  while (true) {
    visit(std::as_const(at));
    int i = varied.size() - 1;
    for (; i >= 0 && ++at[varied[i]] == mesh_shape[varied[i]]; --i) at[varied[i]] = 0;
    if (i < 0) return;
  }
}

inline Coordinate origin(const Shape& mesh_shape) {
  return Coordinate::filled(mesh_shape.size(), 0);
}

}  // namespace detail
}  // namespace tessera
