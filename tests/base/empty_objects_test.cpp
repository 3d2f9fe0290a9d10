// An object that was moved from, or never given a value, gives an error or acts as an empty one.

#include "tessera/tessera.h"

#include "tests/support/files.h"
#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

template <class T>
T moved_from(T x) {
  const T taker = std::move(x);
  return x;  // NOLINT(bugprone-use-after-move)
}

TEST_CASE("a position in a shape counts from either end, and one outside is an error") {
  Shape shape = {2, 3, 5};
  CHECK((shape[-1] == 5 && shape[-3] == 2 && std::as_const(shape)[-2] == 3));
  shape[-1] = 7;
  CHECK_EQ(shape, Shape{2, 3, 7});
  CHECK_ERROR(shape[3], "[3]", "3 entries", "-3 to 2");
  CHECK_ERROR(shape[-4], "[-4]", "-3 to 2");
  CHECK_ERROR(shape.slice(1, 4), "[3]");
  CHECK_ERROR(Shape()[0], "empty");
  CHECK_ERROR(Shape().front(), "empty");
  CHECK_ERROR(Shape().back(), "empty");
  CHECK(moved_from(Shape::filled(9, 1)).empty());
}

TEST_CASE("an empty Tensor, Runs or LocalTensor gives no values") {
  for (Tensor x : {Tensor(), moved_from(iota({2, 3}))}) {
    CHECK_FALSE(x.defined());
    CHECK_FALSE(x.to(DType::int32).reshape({1}).narrow(0, 0, 1).defined());
    CHECK_EQ(to_string(x), "undefined");
    CHECK_ERROR(x.item<float>(), "undefined");
    CHECK_ERROR(x.to_vector<double>(), "undefined");
    CHECK_ERROR(x.data<float>(), "undefined");
    CHECK_ERROR(x.mutable_bytes(), "undefined");
    CHECK_ERROR(x.clone(), "undefined");
    CHECK_ERROR(x.compact(), "undefined");
    CHECK_ERROR(x.expand({4}).select({Runs{{0, 1}, {2, 3}}}), "expand", "undefined");
    CHECK_ERROR(x.write({}, iota({})), "undefined");
    Tensor target = iota({});
    CHECK_ERROR(target.write({}, x), "undefined");
  }
  const Runs runs = moved_from(Runs{{0, 1}, {2, 3}, {4, 5}});
  CHECK(runs.to_vector().empty());
  CHECK(intersect(runs, Runs::range(0, 9)).empty());
  CHECK_ERROR(iota({6}).select({runs}), "select", "dim 0", "moved from");
  CHECK_ERROR(moved_from(LocalTensor({iota({2})})).reconcile(), "LocalTensor");
}

TEST_CASE("an empty Layout or Split is an error") {
  for (const Layout& layout : {Layout(), moved_from(Layout({4}, {2}, {Shard(0)}))}) {
    CHECK_ERROR(layout.shape(), "Layout", "moved from", "assign one");
    CHECK_ERROR(layout.indices({0}), "Layout");
    CHECK_ERROR(layout.local_shape({0}), "Layout");
    CHECK_ERROR(layout.placements(), "Layout");
    CHECK_ERROR(layout.with_pending({}), "Layout");
    CHECK_ERROR(layout.hash(), "Layout");
    CHECK_ERROR(to_string(layout), "Layout");
  }
  for (const Split& whole : {Split::sizes({3, 1}), Split::units(2), Split::segments({2, 2}),
                             Split::runs({Runs::range(0, 1), Runs::range(1, 4)})}) {
    const Split split = moved_from(whole);
    CHECK_ERROR(to_string(split), "Split", "moved from");
    CHECK_ERROR(Layout({4}, {2}, {Shard(0, split)}), "Split");
    CHECK_ERROR(split.piece(Runs::range(0, 4), 0, 2, 0), "Split");
    CHECK_ERROR(split == whole, "Split");
  }
}

TEST_CASE("an empty World, Communicator or FlightRecorder is an error, and empty work is done") {
  on_ranks({2}, [](World& world) {
    const World none = moved_from(world);
    CHECK_ERROR(none.rank(), "World", "moved from");
    CHECK_ERROR(none.size(), "World");
    CHECK_ERROR(none.host_of(0), "World");
    CHECK_ERROR(none.communicator(), "World");
    CHECK_ERROR(none.group({0}), "World");
    CHECK_ERROR(none.flight_recorder(), "World");
    CHECK_ERROR(DeviceMesh(none, {2}), "World");
    CHECK_ERROR(save_checkpoint(none, "unused", CheckpointState()), "World");

    const Communicator group = moved_from(world.communicator());
    CHECK_ERROR(group.ranks(), "Communicator", "moved from");
    CHECK_ERROR(group.barrier(), "Communicator");
    CHECK_ERROR(group.all_reduce(iota({2})), "Communicator");
    CHECK_ERROR(group.all_gather(iota({2})), "Communicator");
    CHECK_ERROR(group.broadcast(iota({2}), 0), "Communicator");
    CHECK_ERROR(group.send(iota({2}), 0), "Communicator");
    CHECK_ERROR(world.communicator().all_reduce(moved_from(iota({2}))), "undefined");

    const FlightRecorder recorder = moved_from(world.flight_recorder());
    CHECK_ERROR(recorder.entries(), "FlightRecorder", "moved from");
    CHECK_ERROR(recorder.reset(), "FlightRecorder");
    CHECK_ERROR(recorder.dump("unused"), "FlightRecorder");

    Work work = world.communicator().all_reduce(Tensor::ones({}));
    for (Work empty : {Work(), moved_from(work)}) {
      CHECK(empty.done());
      CHECK_FALSE(empty.wait().defined());
    }
    CHECK_EQ(work.wait().item<float>(), 2);
  });
}

TEST_CASE("an empty DeviceMesh, DTensor or Parameter is an error") {
  on_ranks({2}, [](World& world) {
    const DeviceMesh mesh(world, {{"tp", 2}});
    const DTensor whole = ones({4}, mesh, {Shard(0)});
    for (const DeviceMesh& none : {DeviceMesh(), moved_from(mesh)}) {
      CHECK_FALSE(none == mesh);
      CHECK_ERROR(none.shape(), "DeviceMesh");
      CHECK_ERROR(none["tp"], "DeviceMesh");
      CHECK_ERROR(none.flatten(), "DeviceMesh");
      CHECK_ERROR(none.root(), "DeviceMesh");
      CHECK_ERROR(none.local(), "DeviceMesh");
      CHECK_ERROR(none.communicator(), "DeviceMesh");
      CHECK_ERROR(none.links(), "DeviceMesh");
      CHECK_ERROR(DeviceMesh::concatenate({mesh, none}), "DeviceMesh");
      CHECK_ERROR(zeros({2}, none), "DeviceMesh");
      CHECK_ERROR(whole.redistribute(none, {Replicate()}), "DeviceMesh");
    }
    CHECK_ERROR(whole.redistribute(mesh, Layout()), "the layout is empty");
    CHECK_ERROR(from_local(moved_from(iota({2})), mesh, {Shard(0)}), "undefined");

    for (DTensor x : {DTensor(), moved_from(whole)}) {
      CHECK_ERROR(x.shape(), "undefined");
      CHECK_ERROR(x.local(), "undefined");
      CHECK_ERROR(x.item<float>(), "undefined");
      CHECK_ERROR(x.grad(), "undefined");
      CHECK_ERROR(x.detach(), "undefined");
      CHECK_ERROR(x + whole, "undefined");
      CHECK_ERROR(add_(x, 1), "undefined");
      CHECK_ERROR(backward(x), "undefined");
      CHECK_ERROR(draw(x), "undefined");
      CHECK_ERROR(nn::SGD({x}, {.lr = 1}), "undefined");
    }
    CHECK_FALSE(moved_from(SavedTensor(whole)).get().defined());

    PendingDTensor later = redistribute_async(whole, {Replicate()});
    CHECK_ERROR(moved_from(later).wait(), "PendingDTensor", "moved from");
    CHECK_ERROR(moved_from(later).done(), "PendingDTensor");
    CHECK_EQ(later.wait().local().numel(), 4);

    for (const nn::Parameter& none :
         {nn::Parameter(), moved_from(nn::Parameter({2}, nn::constant(0)))}) {
      CHECK_FALSE(none.value().defined());
      CHECK_ERROR(none.shape(), "Parameter");
      CHECK_ERROR(none.stored(), "Parameter");
      CHECK_ERROR(none.place_by_default(mesh), "Parameter");
      CHECK_ERROR(none.set_value(whole), "Parameter");
    }
  });
}

TEST_CASE(
    "an empty SafetensorsReader is an error, and an empty PendingSave has nothing to wait for") {
  const TemporaryFolder folder;
  save_safetensors(folder / "x.safetensors", {{"x", iota({2})}});
  const SafetensorsReader reader = moved_from(SafetensorsReader::open(folder / "x.safetensors"));
  CHECK_ERROR(reader.names(), "SafetensorsReader", "moved from");
  CHECK_ERROR(reader.contains("x"), "SafetensorsReader");
  CHECK_ERROR(reader.read("x"), "SafetensorsReader");
  CHECK_ERROR(reader.bytes_read(), "SafetensorsReader");
  CHECK_ERROR(save_safetensors(folder / "y.safetensors", {{"y", moved_from(iota({2}))}}), "y");
  CHECK_NOTHROW(moved_from(PendingSave()).wait());
}

// These have no empty state.
static_assert(!std::is_move_constructible_v<Trace> && !std::is_move_constructible_v<Call> &&
              !std::is_move_constructible_v<CustomOp> &&
              !std::is_move_constructible_v<nn::Sequential>);

}  // namespace
}  // namespace tessera::testing
