#include "tessera/ops/detail/sample_sort.h"

#include <numeric>

#include "tessera/base/detail/scoped.h"
#include "tessera/dtensor/detail/engine_mode.h"
#include "tessera/ops/factories.h"
#include "tessera/ops/shapes.h"

// A rank's rows, one after another, are its list, and the lists of the ranks that cut the dim are
// sorted as one: by row, value, rank and position. That order has no ties, so equal values spread
// over the ranks as distinct ones do. For one row on two ranks:
//
//   the shards                              [7, 1, 3, 9]   [2, 3, 8, 4]
//   each is sorted                          [1, 3, 7, 9]   [2, 3, 4, 8]
//   all get the samples 1, 7, 3 and 8, whose middle one divides the lists
//   each rank is sent its part, and sorts   [1, 2, 3, 3, 4]   [7, 8, 9]
//   the pieces get their sizes back         [1, 2, 3, 3]   [4, 7, 8, 9]

namespace tessera::detail {
namespace {

using Numbers = std::vector<int64_t>;
using Shards = std::vector<Tensor>;

/// A part is then larger than its share by at most a 32nd of the whole, and usually by far less.
constexpr int64_t kSamplesPerRank = 32;

Tensor taken_at(const Tensor& list, const Tensor& positions) {
  return local::gather(list, 0, positions);
}

/// `layout` with `dim` in consecutive pieces that follow the order of the ranks.
Layout in_rank_order(const Layout& layout, int dim) {
  const DimLayout& cut = layout.dims()[dim];
  const Shape& mesh = layout.mesh_shape();
  bool follows = true;
  int64_t end = 0;
  for_each_along(mesh, cut.mesh_dims(), origin(mesh), [&](const Coordinate& at) {
    const Runs piece = cut.indices(at);
    follows = follows && piece == Runs::range(end, end + piece.size());
    end += piece.size();
  });
  return follows ? layout.reduced()
                 : with_dim(layout, dim, DimLayout(cut.extent()).cut_by(mesh, cut.mesh_dims()), {});
}

/// `layout` with the cut of `dim` moved to another dim, if one has an index for every rank. Each
/// rank can then work on whole rows.
std::optional<Layout> with_whole_rows(const Layout& layout, int dim) {
  const Shape& mesh = layout.mesh_shape();
  const MeshDimSet cuts = layout.cut_dims(dim);
  const auto room = [&](int other) {
    return other == dim ? 0
                        : layout.shape()[other] / group_size(mesh, cuts | layout.cut_dims(other));
  };
  const Dims dims = all_dims(layout.ndim());
  const int widest = *std::ranges::max_element(dims, {}, room);
  if (room(widest) == 0) return std::nullopt;
  return with_dim(with_dim(layout, dim, DimLayout(layout.shape()[dim]), {}), widest,
                  layout.dims()[widest].cut_by(mesh, cuts), {});
}

/// The ranks that cut a dim into consecutive pieces, and their lists.
class Lists {
 public:
  Lists(const DeviceMesh& mesh, const Layout& layout, int dim)
      : group_(mesh.communicator(layout.cut_dims(dim))),
        device_(shard_device(mesh)),
        extent_(layout.shape()[dim]),
        dim_(dim),
        shape_(shard_shape(mesh, layout)) {
    for_each_along(mesh.shape(), layout.cut_dims(dim), origin(mesh.shape()),
                   [&](const Coordinate& at) {
                     begins_.push_back(begins_.back() + layout.dims()[dim].size(at));
                   });
    std::swap(shape_[dim], shape_.back());
    rows_ = numel(shape_.slice(0, shape_.size() - 1));
  }

  /// The sorted values and their indices, as shards.
  Shards sort(const Tensor& shard, bool descending) const {
    const Tensor rows = list_of(shard).reshape({rows_, width(own())});
    Tensor order = local::sort(rows, 1, width(own()), descending);
    Tensor values = local::gather(rows, 1, order);
    const Parts parts =
        exchange_sizes(device_ == Device::meta ? Numbers() : divide(values, descending));
    values = send(values, parts);
    const Tensor places = send(places_of(local::map(MapOp::add, order, begins_[own()])), parts);

    // The parts arrive in the order of their ranks, so stable sorts keep ties in the order of
    // indices.
    order = local::sort(values, 0, values.numel(), descending);
    if (rows_ > 1) {
      const Tensor row = taken_at(local::map(MapOp::floor_divide, places, extent_), order);
      order = taken_at(order, local::sort(row, 0, row.numel(), false));
    }
    const Tensor sorted_places =
        local::map(MapOp::add, local::iota(values.numel(), device_), total_before(values.numel()));
    return deliver(sorted_places, {taken_at(values, order),
                                   local::map(MapOp::remainder, taken_at(places, order), extent_)});
  }

  Tensor unsort(const Tensor& sorted, const Tensor& order) const {
    return deliver(places_of(list_of(order).reshape({rows_, width(own())})), {list_of(sorted)})[0];
  }

 private:
  /// How many elements go to each member, and come from it.
  struct Parts {
    Numbers sent;
    Numbers received;
  };

  int own() const { return group_.rank(); }
  int members() const { return group_.size(); }
  int64_t width(int member) const { return begins_[member + 1] - begins_[member]; }
  Tensor on_device(const Numbers& numbers) const { return Tensor::from(numbers).to(device_); }

  Tensor list_of(const Tensor& shard) const {
    return shard.transpose(dim_, -1).reshape({shard.numel()});
  }

  /// For rows of indices, their places in the whole list: row * extent + index.
  Tensor places_of(const Tensor& indices) const {
    const Tensor first =
        local::map(MapOp::mul, local::iota(rows_, device_), extent_).reshape({rows_, 1});
    return local::map(MapOp::add, DType::int64, {&indices, &first}).reshape({indices.numel()});
  }

  /// Where each member's part ends in this rank's sorted rows.
  Numbers divide(const Tensor& sorted, bool descending) const {
    struct Sample {
      int member;
      int64_t position;
      int64_t row;
    };
    // Each sample stands for equally many elements. The members start at different offsets, or
    // lists that are alike would all give the same quantiles.
    const int64_t stride = std::max<int64_t>(rows_ * extent_ / (kSamplesPerRank * members()), 1);
    std::vector<Sample> samples;
    Numbers counts(members());
    Numbers taken;
    for (int member = 0; member < members(); ++member) {
      for (int64_t at = member * stride / members(); at < rows_ * width(member); at += stride) {
        samples.push_back({member, at, at / width(member)});
        ++counts[member];
        if (member == own()) taken.push_back(at);
      }
    }
    if (samples.empty()) return Numbers(members());
    const Tensor values =
        group_.all_gather(taken_at(sorted.reshape({sorted.numel()}), on_device(taken)), counts)
            .wait();
    Numbers order = local::sort(values, 0, values.numel(), descending).to_vector<int64_t>();
    std::ranges::stable_sort(order, {}, [&](int64_t sample) { return samples[sample].row; });

    Numbers splitters;
    Numbers rows;
    for (int member = 1; member < members(); ++member) {
      splitters.push_back(order[member * order.size() / members()]);
      rows.push_back(samples[splitters.back()].row);
    }
    const Tensor in_every_row =
        taken_at(values, on_device(splitters)).expand({rows_, members() - 1});
    const auto search = [&](bool after_equal) {
      return local::gather(local::search(sorted, in_every_row, {after_equal, descending}), 0,
                           on_device(rows).reshape({1, -1}))
          .to_vector<int64_t>();
    };
    const Numbers before_equal = search(false);
    const Numbers after_equal = search(true);
    Numbers ends;
    for (size_t i = 0; i < splitters.size(); ++i) {
      const Sample& splitter = samples[splitters[i]];
      ends.push_back(splitter.member == own()
                         ? splitter.position
                         : splitter.row * width(own()) +
                               (own() < splitter.member ? after_equal : before_equal)[i]);
    }
    ends.push_back(sorted.numel());
    return ends;
  }

  /// Without values, as in a dry run, the parts are taken to be even.
  Parts exchange_sizes(Numbers ends) const {
    if (device_ == Device::meta) {
      int64_t narrowest = extent_;
      for (int member = 0; member < members(); ++member)
        narrowest = std::min(narrowest, width(member));
      Numbers sizes(members(), rows_ * narrowest / members());
      sizes[own()] += rows_ * width(own()) - sizes[0] * members();
      return {sizes, sizes};
    }
    std::adjacent_difference(ends.begin(), ends.end(), ends.begin());
    return {ends, group_.all_to_all(Tensor::from(ends)).wait().to_vector<int64_t>()};
  }

  Tensor send(const Tensor& list, const Parts& parts) const {
    return group_.all_to_all(list.reshape({list.numel()}), parts.sent, parts.received).wait();
  }

  int64_t total_before(int64_t count) const {
    if (device_ == Device::meta) return 0;
    const auto counts =
        group_.all_gather(Tensor::from<int64_t>({count})).wait().to_vector<int64_t>();
    return std::accumulate(counts.begin(), counts.begin() + own(), int64_t{0});
  }

  /// Sends the elements of each of `lists` to the ranks that hold their `places`, and gives shards.
  Shards deliver(const Tensor& places, Shards lists) const {
    const Tensor owners =
        local::search(on_device({begins_.begin() + 1, begins_.end()}),
                      local::map(MapOp::remainder, places, extent_), {.after_equal = true});
    const Tensor order = local::sort(owners, 0, owners.numel(), false);
    const Tensor ends = local::search(taken_at(owners, order), local::iota(members(), device_),
                                      {.after_equal = true});
    const Parts parts =
        exchange_sizes(device_ == Device::meta ? Numbers() : ends.to_vector<int64_t>());

    // A place becomes a position in the shard by leaving out what the others hold of earlier rows.
    const Tensor arrived = send(taken_at(places, order), parts);
    const Tensor left_out = local::map(
        MapOp::mul, local::map(MapOp::floor_divide, arrived, extent_), extent_ - width(own()));
    const Tensor positions = local::map(
        MapOp::sub, local::map(MapOp::sub, DType::int64, {&arrived, &left_out}), begins_[own()]);
    for (Tensor& list : lists) {
      Tensor shard = Tensor::empty({positions.numel()}, list.dtype(), device_);
      local::scatter(shard, 0, positions, send(taken_at(list, order), parts));
      list = shard.reshape(shape_).transpose(dim_, -1);
    }
    return lists;
  }

  Communicator group_;
  Device device_;
  int64_t extent_;
  int dim_;
  /// Of a shard, with the dim and the last one swapped.
  Shape shape_;
  int64_t rows_ = 0;
  Numbers begins_ = {0};
};

Shards sort_shard(const Tensor& shard, int dim, bool descending) {
  const Tensor order = local::sort(shard, dim, shard.shape()[dim], descending);
  return {local::gather(shard, dim, order), order};
}

Tensor unsort_shard(const Tensor& sorted, const Tensor& order, int dim) {
  Tensor out = Tensor::empty(sorted.shape(), sorted.dtype(), sorted.device());
  local::scatter(out, dim, order, sorted);
  return out;
}

/// Runs `on_whole_rows` where that can be arranged, and else `on_lists`. Both turn the operands'
/// shards into the results'.
Tensors along_cut_dim(const Tensors& x, int dim,
                      const std::function<Shards(const Shards&)>& on_whole_rows,
                      const std::function<Shards(const Lists&, const Shards&)>& on_lists) {
  const DeviceMesh& mesh = x[0].mesh();
  const Layout layout = in_rank_order(x[0].layout(), dim);
  if (is_strict()) {
    fail(
        "sort: in strict mode dim {} of {} may not be cut, since its elements must move; "
        "redistribute it first",
        dim, x[0].layout());
  }
  const std::optional<Layout> whole_rows = with_whole_rows(layout, dim);
  Shards shards;
  for (const DTensor& operand : x)
    shards.push_back(shard_in("sort", operand, whole_rows.value_or(layout)));
  const Scoped<std::string_view> serving(RankContext::current().current_op, "sort");
  Tensors results;
  // A rank outside the mesh needs only the shapes, which are the same either way.
  for (const Tensor& shard : whole_rows || !mesh.is_member()
                                 ? on_whole_rows(shards)
                                 : on_lists(Lists(mesh, layout, dim), shards)) {
    results.push_back(result_from(
        x[0], whole_rows ? shard_in("sort", wrap(shard, mesh, *whole_rows), layout) : shard,
        layout));
  }
  return results;
}

const BuiltIn<Along> kUnsort({
    .name = "unsort",
    .rule = [](const Signature& call) -> Rule {
      Rule rule;
      const Rule::Term term = with_whole_dims(rule, call.shapes[0], {attribute_as<int>(call, 0)});
      return rule.operand(term).operand(term).result(term, call.dtypes[0]);
    },
    .kernel = [](const Call& call,
                 const Along& a) { return unsort_shard(call[0], call[1], a.dim); },
    .gradient = [](const OpBackward& backward, const Along& a) -> Gradients {
      const DTensor order = backward.operand(1);
      const DTensor inverse =
          unsort(expand(along(arange_like(order, a.dim), a.dim, order.ndim()), order.shape()),
                 order, a.dim);
      return {unsort(backward.grad(), inverse, a.dim), {}};
    },
    .uses = {{.operands = {1}}},
    .composition = [](const Tensors& x, const Along& a) -> Tensors {
      const DTensor& cut = x[0].layout().dims()[a.dim].is_cut() ? x[0] : x[1];
      return along_cut_dim(
          {laid_out_like("sort", x[0], cut), x[1]}, a.dim,
          [&](const Shards& own) -> Shards { return {unsort_shard(own[0], own[1], a.dim)}; },
          [](const Lists& lists, const Shards& own) -> Shards {
            return {lists.unsort(own[0], own[1])};
          });
    },
});

}  // namespace

ValuesAndIndices sort_across_ranks(const DTensor& x, int dim, bool descending) {
  const Tensors sorted = along_cut_dim(
      {x}, dim, [&](const Shards& own) { return sort_shard(own[0], dim, descending); },
      [&](const Lists& lists, const Shards& own) { return lists.sort(own[0], descending); });
  return {sorted[0], sorted[1]};
}

DTensor unsort(const DTensor& sorted, const DTensor& order, int dim) {
  return kUnsort({sorted, order}, {dim});
}

}  // namespace tessera::detail
