#include "tessera/placements/layout.h"

#include <mutex>
#include <ostream>
#include <unordered_map>

#include "tessera/base/detail/format.h"
#include "tessera/base/detail/hash.h"

namespace tessera {

using detail::DimLayout;

/// The layouts that are alive. It holds nothing that depends on a rank, so all ranks share it.
class Layout::Table {
 public:
  static std::shared_ptr<const Data> intern(Data wanted) {
    // Never destroyed, since static and thread-local tensors may outlive any other static.
    static auto* const table = new Table;
    // Declared before the lock: dropping a last reference takes the lock too.
    std::vector<std::shared_ptr<const Data>> others;
    const std::lock_guard lock(table->mutex_);
    for (auto [at, end] = table->entries_.equal_range(wanted.hash); at != end; ++at) {
      std::shared_ptr<const Data> found = at->second.lock();
      if (found && found->mesh_shape == wanted.mesh_shape && found->pending == wanted.pending &&
          found->dims == wanted.dims) {
        return found;
      }
      others.push_back(std::move(found));
    }
    const std::shared_ptr<const Data> made(new Data(std::move(wanted)), [](const Data* data) {
      table->forget(data->hash);
      delete data;
    });
    table->entries_.emplace(made->hash, made);
    return made;
  }

 private:
  void forget(uint64_t hash) {
    const std::lock_guard lock(mutex_);
    for (auto [at, end] = entries_.equal_range(hash); at != end;) {
      at = at->second.expired() ? entries_.erase(at) : std::next(at);
    }
  }

  std::mutex mutex_;
  std::unordered_multimap<uint64_t, std::weak_ptr<const Data>> entries_;
};

Layout::Layout(const Shape& mesh_shape, std::vector<DimLayout> dims, Pending pending) {
  Data data{.mesh_shape = mesh_shape, .dims = std::move(dims)};
  for (const int mesh_dim : pending.dims.list()) {
    if (mesh_shape[mesh_dim] > 1) {
      data.pending = {data.pending.dims | MeshDimSet::of(mesh_dim), pending.op};
    }
  }
  data.hash = detail::mix_all(
      data.pending.dims.bits() << 3U | static_cast<uint32_t>(data.pending.op), mesh_shape);
  for (const DimLayout& dim : data.dims) {
    data.shape.push_back(dim.extent());
    data.cut_dims |= dim.mesh_dims();
    data.hash = detail::mix(data.hash, dim.hash());
  }
  data_ = Table::intern(std::move(data));
}

Layout Layout::replicated(const Shape& shape, const Shape& mesh_shape) {
  return {mesh_shape, std::vector<DimLayout>(shape.begin(), shape.end()), {}};
}

Selection Layout::indices(const Coordinate& at) const {
  Selection held;
  held.reserve(ndim());
  for (const DimLayout& dim : dims()) held.push_back(dim.indices(at));
  return held;
}

Shape Layout::local_shape(const Coordinate& at) const {
  Shape shape;
  for (const DimLayout& dim : dims()) shape.push_back(dim.size(at));
  return shape;
}

Layout Layout::with_pending(Pending pending) const { return {mesh_shape(), dims(), pending}; }

std::string to_string(const Layout& layout) {
  return detail::text("{} {}", layout.shape(), layout.placements());
}

std::ostream& operator<<(std::ostream& out, const Layout& layout) {
  return out << to_string(layout);
}

}  // namespace tessera
