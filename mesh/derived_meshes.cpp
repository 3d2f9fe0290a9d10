// Slices and reshapes of a mesh.

#include <algorithm>

#include "tessera/base/detail/format.h"
#include "tessera/mesh/detail/mesh_state.h"

namespace tessera {
namespace {

using detail::Axes;
using detail::Axis;
using detail::fail;
using detail::MeshState;

/// Divides `axes` into dims of `sizes`, if every boundary falls on a divisor of an axis.
std::optional<std::vector<Axes>> divide(Axes axes, const Shape& sizes) {
  std::vector<Axes> dims;
  for (int64_t wanted : sizes) {
    dims.emplace_back();
    while (wanted > 1) {
      Axis& outermost = axes[0];
      const int64_t taken = std::min(wanted, outermost.size);
      if (wanted % taken != 0 || outermost.size % taken != 0) return std::nullopt;
      outermost.size /= taken;
      wanted /= taken;
      append_axis(dims.back(), {taken, outermost.span()});
      if (outermost.size == 1) axes.erase(0);
    }
  }
  return dims;
}

template <class List>
List spliced(const List& list, int position, const List& replacement) {
  List result;
  for (int i = 0; i < std::ssize(list); ++i) {
    if (i != position) {
      result.push_back(list[i]);
    } else {
      for (const auto& item : replacement) result.push_back(item);
    }
  }
  return result;
}

}  // namespace

DeviceMesh DeviceMesh::slice(const std::vector<std::string>& names) const {
  std::vector<Axes> axes;
  axes.reserve(names.size());
  for (const std::string& name : names) {
    if (std::ranges::count(names, name) > 1) {
      fail("slice: the mesh dim \"{}\" is named twice", name);
    }
    axes.push_back(MeshState::of(*this).axes[dim(name)]);
  }
  return MeshState::derive(*this, names, std::move(axes));
}

DeviceMesh DeviceMesh::at(std::string_view name, int64_t index) const {
  const int along = dim(name);
  const int64_t extent = shape()[along];
  if (index < -extent || index >= extent) {
    fail("at: {} has no index {} along \"{}\"; give one from 0 to {}", *this, index, name,
         extent - 1);
  }
  return MeshState::part_of(*this, along, {static_cast<int>((index + extent) % extent)}, false);
}

DeviceMesh DeviceMesh::flatten(const std::vector<std::string>& names,
                               const std::string& name) const {
  const std::vector<std::string>& merged = names.empty() ? this->names() : names;
  Axes joined;
  MeshDimSet taken;
  for (const std::string& part : merged) {
    if (taken.contains(dim(part))) fail("flatten: the mesh dim \"{}\" is named twice", part);
    taken |= MeshDimSet::of(dim(part));
    for (const Axis axis : state_->axes[dim(part)]) append_axis(joined, axis);
  }
  std::vector<std::string> new_names;
  std::vector<Axes> axes;
  for (int d = 0; d < ndim(); ++d) {
    if (taken.contains(d) && d != taken.list()[0]) continue;
    new_names.push_back(!taken.contains(d) ? this->names()[d]
                        : name.empty()     ? detail::join(merged, "_")
                                           : name);
    axes.push_back(taken.contains(d) ? joined : state_->axes[d]);
  }
  return MeshState::derive(*this, std::move(new_names), std::move(axes));
}

DeviceMesh DeviceMesh::unflatten(std::string_view name, const std::vector<MeshDim>& dims) const {
  const int position = dim(name);
  const auto [inner_names, sizes] =
      detail::resolve_dims("unflatten", dims, shape()[position], ndim());
  std::vector<std::string> new_names = spliced(names(), position, inner_names);
  if (const auto axes = divide(state_->axes[position], sizes)) {
    return MeshState::derive(*this, std::move(new_names), spliced(state_->axes, position, *axes));
  }
  // The new dims run across those of the root, so this is no slice of it.
  return MeshState::make_root(world(), std::move(new_names), spliced(shape(), position, sizes),
                              ranks(), device());
}

DeviceMesh DeviceMesh::concatenate(const std::vector<DeviceMesh>& parts) {
  if (parts.empty()) fail("concatenate: there are no meshes");
  std::vector<std::string> names;
  std::vector<Axes> axes;
  std::vector<Axis> used;
  for (const DeviceMesh& part : parts) {
    if (part.root() != parts[0].root()) {
      fail("concatenate: {} and {} are not slices of one root mesh", parts[0], part);
    }
    names.insert(names.end(), part.names().begin(), part.names().end());
    for (const Axes& dim : part.state_->axes) {
      axes.push_back(dim);
      used.insert(used.end(), dim.begin(), dim.end());
    }
  }
  std::ranges::sort(used, [](Axis a, Axis b) { return a.stride < b.stride; });
  const auto clash = [](Axis inner, Axis outer) { return outer.stride % inner.span() != 0; };
  if (std::ranges::adjacent_find(used, clash) != used.end()) {
    fail("concatenate: {} overlap; each dim of the root may stand only once",
         detail::join(parts, " and "));
  }
  return MeshState::derive(parts[0], std::move(names), std::move(axes));
}

}  // namespace tessera
