#include "tessera/checkpoint/detail/stored_pieces.h"

#include <optional>
#include <set>
#include <tuple>

#include "tessera/base/detail/format.h"
#include "tessera/checkpoint/detail/data_file.h"
#include "tessera/checkpoint/detail/folder.h"
#include "tessera/placements/detail/overlaps.h"

namespace tessera::detail {
namespace {

using PieceVisitor = std::function<void(const StoredPiece&)>;

std::optional<Selection> common_elements(const Selection& a, const Selection& b) {
  Selection common;
  for (size_t dim = 0; dim < a.size(); ++dim) {
    if (common.emplace_back(intersect(a[dim], b[dim])).empty()) return std::nullopt;
  }
  return common;
}

[[noreturn]] void refuse_file(const Error& error, const std::string& name) {
  fail("{} (it should hold a piece of the tensor '{}')", error.what(), name);
}

/// Version 1.
void visit_listed_pieces(const Index& index, const WantedElements& wanted,
                         const PieceVisitor& visit) {
  using Need = std::tuple<const std::string&, const ListedPiece&, Selection>;
  std::map<std::string, std::vector<Need>> needs;
  for (const auto& [name, own] : wanted) {
    for (const ListedPiece& piece : index.tensors.at(name).pieces) {
      if (auto common = common_elements(piece.indices, own)) {
        needs[piece.file].emplace_back(name, piece, std::move(*common));
      }
    }
  }
  for (const auto& [file_name, list] : needs) {
    std::optional<InputFile> file;
    SafetensorsHeader header;
    try {
      header = read_safetensors_header(file.emplace(data_path(index.path, file_name)));
    } catch (const Error& error) {
      refuse_file(error, std::get<0>(list.front()));
    }
    for (const auto& [name, piece, common] : list) {
      if (!header.contains(name)) fail("{}: there is no tensor '{}'", file->path(), name);
      const StoredTensor& stored = header.at(name);
      const DType dtype = index.tensors.at(name).dtype;
      if (stored.dtype != dtype || stored.shape != shape_of(piece.indices)) {
        fail(
            "{}: the piece of the tensor '{}' is {} of shape {}, but the index says {} of shape {}",
            file->path(), name, stored.dtype ? text("{}", *stored.dtype) : stored.type,
            stored.shape, dtype, shape_of(piece.indices));
      }
      visit({*file, name, stored, piece.indices, piece.checksum, common});
    }
  }
}

/// Version 2. It first finds the files, and then asks of each what it holds, so that there is never
/// a list of all pieces.
class PieceFinder {
 public:
  PieceFinder(const Index& index, const WantedElements& wanted) : index_(index) {
    for (const auto& [name, own] : wanted) {
      if (numel(shape_of(own)) == 0) continue;
      try {
        add({name, index.tensors.at(name), own});
      } catch (const Error& error) {
        fail("{}: the tensor '{}': {}", index.path, name, error.what());
      }
    }
  }

  void visit_all(const PieceVisitor& visit) const {
    for (const int rank : writers()) visit_file(rank, visit);
  }

 private:
  struct Need {
    const std::string& name;
    const IndexedTensor& tensor;
    const Selection& wanted;
  };

  struct Mesh {
    std::vector<int> ranks;
    std::map<int, int64_t> positions;
  };

  /// Tensors that lie alike, as most of a model's do, share the arithmetic.
  struct Alike {
    const Mesh* mesh = nullptr;
    /// Of the mesh, whose first dim may be one that the layout lacks.
    Shape shape;
    Layout layout;
    Dims replica_dims;
    std::vector<Need> needs;

    int added_dims() const { return shape.size() - layout.mesh_shape().size(); }
  };

  const Mesh& mesh_of(const StoredMesh& stored) {
    const auto [known, is_new] = meshes_.try_emplace(&stored);
    Mesh& mesh = known->second;
    if (!is_new) return mesh;
    mesh.ranks = stored.ranks();
    for (const int rank : mesh.ranks) {
      if (!mesh.positions.emplace(rank, mesh.positions.size()).second) {
        fail("its mesh has the rank {} twice", rank);
      }
    }
    return mesh;
  }

  Alike lay_out(const IndexedTensor& tensor) {
    const Shape& shape = tensor.mesh->shape;
    const Placements placements = parse_placements(*tensor.placements);
    const int added = std::ssize(placements) < shape.size() ? 1 : 0;
    Shape own_shape;
    for (int dim = added; dim < shape.size(); ++dim) own_shape.push_back(shape[dim]);
    Alike alike{&mesh_of(*tensor.mesh), shape, Layout(tensor.shape, own_shape, placements)};
    if (!alike.layout.pending().empty()) fail("a stored tensor cannot be Partial");
    for (int dim = 0; dim < shape.size(); ++dim) {
      if (dim < added || !alike.layout.cut_dims().contains(dim - added)) {
        alike.replica_dims.push_back(dim);
      }
    }
    return alike;
  }

  void add(const Need& need) {
    const IndexedTensor& tensor = need.tensor;
    const auto [known, is_new] = places_.try_emplace(
        {tensor.mesh.get(), tensor.placements.get(), to_string(tensor.shape)}, groups_.size());
    if (is_new) groups_.push_back(lay_out(tensor));
    Alike& alike = groups_[known->second];
    const int64_t replicas = numel(pick(alike.shape, alike.replica_dims));
    if (tensor.replica >= replicas) fail("there is no replica {} of {}", tensor.replica, replicas);
    alike.needs.push_back(need);
  }

  std::set<int> writers() const {
    std::set<int> ranks;
    for (const Alike& alike : groups_) {
      const Layout& layout = alike.layout;
      const Selection* last = nullptr;
      std::vector<Overlap> holders;
      for (const Need& need : alike.needs) {
        if (last == nullptr || *last != need.wanted) {
          holders = overlaps(layout, need.wanted, origin(layout.mesh_shape()), layout.cut_dims());
        }
        last = &need.wanted;
        Coordinate at = origin(alike.shape);
        const Coordinate copy = unravel(need.tensor.replica, pick(alike.shape, alike.replica_dims));
        for (int i = 0; i < copy.size(); ++i) at[alike.replica_dims[i]] = copy[i];
        const Dims cuts = layout.cut_dims().list();
        for (const Overlap& holder : holders) {
          for (const int dim : cuts) at[alike.added_dims() + dim] = holder.at[dim];
          ranks.insert(alike.mesh->ranks[ravel(at, alike.shape)]);
        }
      }
    }
    return ranks;
  }

  void visit_file(int rank, const PieceVisitor& visit) const {
    std::optional<DataFile> file;
    for (const Alike& alike : groups_) {
      const auto position = alike.mesh->positions.find(rank);
      if (position == alike.mesh->positions.end()) continue;
      const Coordinate at = unravel(position->second, alike.shape);
      Coordinate in_layout;
      for (int dim = alike.added_dims(); dim < at.size(); ++dim) in_layout.push_back(at[dim]);
      const Selection indices = alike.layout.indices(in_layout);
      const int64_t replica = position_along(alike.shape, alike.replica_dims, at);
      for (const Need& need : alike.needs) {
        if (need.tensor.replica != replica) continue;
        const std::optional<Selection> common = common_elements(indices, need.wanted);
        if (!common) continue;
        try {
          if (!file) {
            file.emplace(data_path(index_.path, rank_file(index_.save, rank, RankFile::data)),
                         index_.id, rank);
          }
        } catch (const Error& error) {
          refuse_file(error, need.name);
        }
        const DataFile::Piece piece = file->find(need.name, need.tensor, shape_of(indices));
        visit({file->input(), need.name, piece.stored, indices, piece.checksum, *common});
      }
    }
  }

  const Index& index_;
  std::map<const StoredMesh*, Mesh> meshes_;
  /// In `groups_`, by mesh, placements and shape.
  std::map<std::tuple<const StoredMesh*, const std::string*, std::string>, size_t> places_;
  std::vector<Alike> groups_;
};

}  // namespace

void visit_pieces(const Index& index, const WantedElements& wanted, const PieceVisitor& visit) {
  if (index.version == 1) return visit_listed_pieces(index, wanted, visit);
  PieceFinder(index, wanted).visit_all(visit);
}

}  // namespace tessera::detail
