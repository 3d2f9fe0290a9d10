#include "tessera/ops/detail/generator.h"

#include <map>

#include "tessera/collectives/detail/control.h"
#include "tessera/dtensor/detail/mapped_shards.h"
#include "tessera/dtensor/detail/recipe.h"
#include "tessera/mesh/detail/stage_mesh.h"
#include "tessera/ops/detail/making.h"
#include "tessera/ops/detail/support.h"
#include "tessera/ops/draw_scope.h"

namespace tessera {
namespace detail {
namespace {

/// A rank's `SynchronizedDraws`.
struct DrawScopes {
  int depth = 0;
  DeviceMesh mesh;
  uint64_t draws_at_entry = 0;
  /// By the ranks of a mesh: the draws in its last scope, which they have not yet compared.
  std::map<std::vector<int>, int64_t> unchecked;
};

DrawScopes& draw_scopes() { return RankContext::current().state<DrawScopes>(); }

/// Some ranks of `mesh` may have drawn on a smaller mesh without the others knowing, so all go on
/// from the highest count. The same message compares their seeds.
void synchronize_generators(std::string_view op, const DeviceMesh& mesh) {
  GeneratorState& state = RankContext::current().generator;
  DrawScopes& scopes = draw_scopes();
  if (scopes.depth > 0) {
    // All ranks of a pipeline pass through every stage's draws.
    const DeviceMesh& drawing = mesh.size() == mesh.root().size() ? whole_mesh_of(mesh) : mesh;
    if (drawing == scopes.mesh || drawing.ranks() == scopes.mesh.ranks()) return;
    fail(
        "{}: inside SynchronizedDraws for {}, a draw on {} could leave the other ranks behind; "
        "draw on the "
        "whole mesh, or outside the scope",
        op, scopes.mesh, mesh);
  }
  if (mesh.size() > 1 && shard_device(mesh) != Device::meta) {
    const auto seed = static_cast<int64_t>(state.seed);
    const auto draws = static_cast<int64_t>(state.draws);
    const auto last_scope = scopes.unchecked.extract(mesh.ranks());
    const int64_t unchecked = last_scope ? last_scope.mapped() : 0;
    // The greatest complement is that of the least number.
    const std::vector<int64_t> agreed =
        reduce_numbers(op, mesh.communicator(), {draws, seed, ~seed, ~draws, unchecked, ~unchecked},
                       ReduceOp::max);
    if (agreed[4] != ~agreed[5]) {
      fail(
          "{}: in their last SynchronizedDraws, ranks of {} made {} and {} draws, so what they "
          "drew since "
          "does not fit together; make the same draws on all",
          op, mesh, ~agreed[5], agreed[4]);
    }
    if (agreed[1] != ~agreed[2]) {
      fail(
          "{}: the ranks of {} have different seeds, such as {} and {}; give manual_seed the same "
          "on all, since shards differ by themselves",
          op, mesh, static_cast<uint64_t>(~agreed[2]), static_cast<uint64_t>(agreed[1]));
    }
    if (agreed[0] != ~agreed[3] && mesh.size() < mesh.root().size()) {
      fail(
          "{}: ranks of the slice {} have made {} and {} draws, and the other slices of {} cannot "
          "know that; first draw once on that root, or restore generator_state() after a draw that "
          "only some ranks make",
          op, mesh, ~agreed[3], agreed[0], mesh.root());
    }
    state.draws = static_cast<uint64_t>(agreed[0]);
  }
}

/// The seed, the count of draws, and the rows of the micro-batch.
constexpr int64_t kDrawNumbers = 4;

struct Serving {
  std::string_view op;

  void describe(AttributeWriter& writer) const { writer.for_kernel("for", op); }
};

const BuiltIn<Serving> kNextDraw({.name = "next_draw",
                                  .composition = [](const Tensors& x, const Serving& a) -> Tensors {
                                    const DeviceMesh& mesh = x[0].mesh();
                                    synchronize_generators(a.op, mesh);
                                    RankContext& context = RankContext::current();
                                    const BatchRows rows = context.state<Recording>().rows;
                                    const auto numbers = {
                                        static_cast<int64_t>(context.generator.seed),
                                        static_cast<int64_t>(context.generator.draws++), rows.first,
                                        rows.count};
                                    return {wrap(Tensor::from<int64_t>(numbers), mesh,
                                                 Layout::replicated({kDrawNumbers}, mesh.shape()))};
                                  }},
                                 {.layout_operand = 0});

struct Draw {
  Distribution distribution;
  DType dtype;

  void describe(AttributeWriter& writer) const {
    writer.for_rule("dtype", dtype);
    writer.for_kernel("kind", distribution.kind);
    writer.for_kernel("a", distribution.a);
    writer.for_kernel("b", distribution.b);
  }
};

const BuiltIn<Draw> kDraw({
    .name = "draw",
    .rule = [](const Signature& call) -> Rule {
      Rule rule = factory_rule(call);
      return rule.operand({rule.whole(kDrawNumbers)});
    },
    .kernel =
        [](const Call& call, const Draw& a) {
          Tensor out = call.empty();
          const Shape& shape = call.layout().shape();
          const int64_t first = first_index_in_batch(call[1], shape.empty() ? 0 : shape[0]);
          if (const auto* run = kernels(out)) {
            Selection held;
            for (int dim = 0; dim < out.ndim(); ++dim) held.push_back(call.indices(dim));
            if (first > 0) held[0] = Window{first, shape[0]}.image(held[0]);
            run->random(a.distribution, state_in(call[1]), shape, held, out);
          }
          return out;
        },
});

[[noreturn]] void refuse_part(std::string_view op, const Shape& shape) {
  fail(
      "{}: this draw of shape {} is for one rank's part of a cut tensor, and with one seed all "
      "parts get the same numbers; draw for the DTensor outside local_map or before to_local, or "
      "call manual_seed here to give each rank numbers of its own",
      op, shape);
}

}  // namespace

DTensor next_draw(std::string_view op, const DTensor& x) { return kNextDraw({x}, {op}); }

void refuse_in_draw_scope(std::string_view op) {
  if (draw_scopes().depth > 0)
    fail(
        "{}: inside SynchronizedDraws nothing would compare the ranks' seeds; seed before the "
        "scope",
        op);
}

GeneratorState state_in(const Tensor& draw) {
  const auto* numbers = draw.data<int64_t>();
  return {static_cast<uint64_t>(numbers[0]), static_cast<uint64_t>(numbers[1])};
}

int64_t first_index_in_batch(const Tensor& draw, int64_t extent) {
  const auto* numbers = draw.data<int64_t>();
  const BatchRows rows{numbers[2], numbers[3]};
  if (rows.count == 0) return 0;
  if (extent % rows.count != 0) {
    fail(
        "draw: in a micro-batch of {} rows, random numbers need those rows outermost, but dim 0 "
        "has {} indices; put the batch first, or draw before the step",
        rows.count, extent);
  }
  return extent / rows.count * rows.first;
}

DTensor draw_with(const DTensor& draw, const Distribution& distribution, const DTensor& model,
                  DType dtype) {
  return kDraw({model, draw}, {distribution, dtype});
}

void check_is_whole(std::string_view op, const DTensor& x) {
  if (state_of(x).provenance.part_since_seeding == RankContext::current().seedings) {
    refuse_part(op, x.shape());
  }
}

void check_is_whole(std::string_view op, const Shape& shape, const DeviceMesh& mesh) {
  RankContext& context = RankContext::current();
  const MappedShards& mapped = context.state<MappedShards>();
  if (mesh.size() == 1 && mapped.seedings == context.seedings &&
      std::ranges::count(mapped.shapes, shape) > 0) {
    refuse_part(op, shape);
  }
}

}  // namespace detail

SynchronizedDraws::SynchronizedDraws(const DeviceMesh& mesh) {
  detail::synchronize_generators("SynchronizedDraws", mesh);
  detail::DrawScopes& scopes = detail::draw_scopes();
  if (scopes.depth++ > 0) return;
  scopes.mesh = mesh;
  scopes.draws_at_entry = RankContext::current().generator.draws;
}

SynchronizedDraws::~SynchronizedDraws() {
  detail::DrawScopes& scopes = detail::draw_scopes();
  if (--scopes.depth > 0) return;
  scopes.unchecked[std::exchange(scopes.mesh, {}).ranks()] =
      static_cast<int64_t>(RankContext::current().generator.draws - scopes.draws_at_entry);
}

}  // namespace tessera
