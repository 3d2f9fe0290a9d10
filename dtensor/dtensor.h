#pragma once

#include <iosfwd>
#include <memory>
#include <string>
#include <vector>

#include "tessera/dtensor/methods.h"
#include "tessera/mesh/device_mesh.h"
#include "tessera/placements/layout.h"
#include "tessera/tensor/tensor.h"

namespace tessera {
namespace detail {
struct TensorState;
}

/// A tensor that is spread over a mesh. Its shape and values are those that one device would have.
///
/// Copies of a handle name the same tensor. Every op makes a new one, and an in-place op changes
/// only the tensor that it is given. All ranks of the mesh must make the same calls, except for
/// those marked local.
class DTensor : public DTensorMethods {
 public:
  /// An undefined tensor, which stands for an absent one.
  DTensor() = default;
  DTensor(const DTensor&) = default;
  DTensor(DTensor&&) noexcept = default;
  ~DTensor() = default;
  /// Makes this handle name another tensor.
  DTensor& operator=(const DTensor&) & = default;
  DTensor& operator=(DTensor&&) & noexcept = default;
  /// Assigning to a slice or another temporary would change nothing, so it does not compile.
  template <class T = DTensor>
  void operator=(
      T&& /*value*/) && {  // NOLINT(*-unconventional-assign-operator,*-assignment-signature)
    static_assert(detail::kNever<T>,
                  "this DTensor is a temporary, so assigning to it would change nothing; write a "
                  "part with index_put_ or write_slice_, a gradient with set_grad, a parameter "
                  "with set_value");
  }

  /// These are local.
  bool defined() const { return state_ != nullptr; }
  const Shape& shape() const { return layout().shape(); }
  int ndim() const { return shape().size(); }
  int dim() const { return ndim(); }
  int64_t size(int dim) const { return shape()[detail::wrap_dim("size", dim, ndim())]; }
  int64_t numel() const { return tessera::numel(shape()); }
  DType dtype() const;
  const DeviceMesh& mesh() const;
  Device device() const { return mesh().device(); }
  const Layout& layout() const;
  /// Those that it was given, or else the plainest that describe its layout.
  Placements placements() const;

  /// This rank's shard as raw data; outside the mesh it has no elements. Local.
  Tensor local() const;
  /// The global indices of that shard. Local.
  Selection local_indices() const;

  /// This rank's shard on its own one-rank mesh, with gradients. Local.
  ///
  /// Along a mesh dim that does not cut the tensor, the ranks' gradients can mean two things, and
  /// `grad_placements` must say which: Replicate if all compute the same, Partial if each computes
  /// a term of the sum. Backward refuses to guess.
  DTensor to_local(const Placements& grad_placements = {}) const;
  /// The whole tensor on each rank's own mesh; `grad_placements` as above.
  DTensor full_tensor(const Placements& grad_placements = {}) const;

  /// The same values in another layout, or on another mesh of the world.
  DTensor redistribute(const Placements& placements) const;
  DTensor redistribute(const DeviceMesh& mesh, const Placements& placements) const;
  DTensor redistribute(const DeviceMesh& mesh, const Layout& layout) const;

  /// The only element, the same on every rank.
  template <class T>
  T item() const {
    return single_value().template item<T>();
  }
  /// All elements in row-major order, the same on every rank.
  template <class T>
  std::vector<T> to_vector() const {
    return values("to_vector").template to_vector<T>();
  }

  /// Makes this tensor a leaf that collects a gradient, or no longer one, and returns it.
  DTensor requires_grad(bool wanted = true) const;
  /// Whether it is such a leaf, or was computed from one.
  bool needs_grad() const;
  bool is_leaf() const;
  /// A leaf's gradient, laid out like the leaf. Undefined until backward has reached it.
  DTensor grad() const;
  /// Replaces it with `gradient`, which has the leaf's shape and dtype and any layout. An undefined
  /// one removes it.
  void set_grad(const DTensor& gradient) const;
  void zero_grad() const;
  /// The same values without a history.
  DTensor detach() const;

 private:
  friend struct detail::TensorState;
  friend std::string to_string(const DTensor& x);

  Tensor values(std::string_view op) const;
  Tensor single_value() const;

  std::shared_ptr<detail::TensorState> state_;
};

inline const DTensor& DTensorMethods::self() const { return static_cast<const DTensor&>(*this); }
inline DTensor& DTensorMethods::self() { return static_cast<DTensor&>(*this); }

/// The global values with the placements and the mesh. All ranks of the mesh must call it.
std::string to_string(const DTensor& x);
std::ostream& operator<<(std::ostream& out, const DTensor& x);

}  // namespace tessera
