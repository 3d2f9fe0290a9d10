#include "tessera/tensor/tensor.h"

#include "tessera/tensor/memory.h"

#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

using Values = std::vector<double>;

TEST_CASE("views show the right elements without allocating") {
  const Tensor x = iota({2, 3});
  const int64_t before = memory_stats().allocations;
  const Tensor views[] = {x.reshape({3, -1}), x.transpose(0, 1), x.narrow(1, 2, 2, -2),
                          x.narrow(0, 1, 1).expand({2, 3}),
                          x.select({Runs::range(0, 2), Runs::range(1, 3)})};
  CHECK_EQ(memory_stats().allocations, before);
  CHECK_EQ(views[0].shape(), Shape{3, 2});
  CHECK_EQ(views[1].to_vector<double>(), Values{0, 3, 1, 4, 2, 5});
  CHECK_EQ(views[2].to_vector<double>(), Values{2, 0, 5, 3});
  CHECK_EQ(views[3].to_vector<double>(), Values{3, 4, 5, 3, 4, 5});
  CHECK_EQ(views[4].to_vector<double>(), Values{1, 2, 4, 5});
}

TEST_CASE("zeros and ones take a shape and a dtype") {
  CHECK(identical(Tensor::zeros({2}), Tensor::from<float>({0, 0})));
  CHECK(identical(Tensor::ones({3}, DType::int64), Tensor::from<int64_t>({1, 1, 1})));
}

TEST_CASE("what strides cannot express is copied in row-major order") {
  const Tensor x = iota({2, 3});
  CHECK_EQ(x.transpose(0, 1).reshape({2, 3}).to_vector<double>(), Values{0, 3, 1, 4, 2, 5});
  CHECK_EQ(x.select({Runs::range(0, 2), Runs{{0, 1}, {2, 3}}}).to_vector<double>(),
           Values{0, 2, 3, 5});
}

TEST_CASE("a write changes one tensor, and copies only while the storage is shared") {
  Tensor x = iota({4});
  Tensor view = x.narrow(0, 1, 2);
  x.write({Runs{{0, 1}, {2, 3}}}, Tensor::from<float>({8, 9}));
  CHECK_EQ(view.to_vector<double>(), Values{1, 2});
  view.mutable_data<float>()[0] = 7;
  const std::byte* own = x.bytes();
  x.mutable_data<float>()[3] = 6;
  CHECK(x.bytes() == own);
  CHECK_EQ(x.to_vector<double>(), Values{8, 1, 9, 6});
}

TEST_CASE("a tensor may be written with a view of itself, and an expanded one element by element") {
  Tensor x = iota({4});
  x.write({Runs::range(1, 4)}, x.narrow(0, 0, 3));
  CHECK_EQ(x.to_vector<double>(), Values{0, 0, 1, 2});
  Tensor ones = Tensor::full({}, 1).expand({3});
  ones.mutable_data<float>()[1] = 5;
  CHECK_EQ(ones.to_vector<double>(), Values{1, 5, 1});
}

TEST_CASE("views and accesses beyond a tensor are refused") {
  Tensor x = iota({2, 3});
  CHECK_ERROR(x.narrow(1, 2, 2), "narrow");
  CHECK_ERROR(x.reshape({4}), "reshape", "[2, 3]");
  CHECK_ERROR(x.expand({4, 3}), "expand", "[4, 3]");
  CHECK_ERROR(x.select({Runs::range(0, 3), Runs::range(0, 1)}), "select");
  CHECK_ERROR(x.write(select_all({2, 3}), iota({5})), "write", "[5]");
  CHECK_ERROR(x.data<double>(), "float32", "float64");
  CHECK_ERROR(x.item<float>(), "item", "[2, 3]");
  CHECK_ERROR(Tensor::from<float>({1, 2}, {3}), "[3]");
  CHECK_ERROR(Tensor::empty({-1}), "[-1]");
  CHECK_ERROR(Tensor::empty({int64_t{1} << 40, int64_t{1} << 40}), "1099511627776");
}

TEST_CASE("each rank counts its own memory, and freed memory is used again") {
  simulate(2, [](World& world) {
    const int64_t count = 1024 * (world.rank() + 1);
    Tensor x = Tensor::empty({count});
    world.communicator().barrier().wait();
    CHECK_EQ(memory_stats().bytes_in_use, 4 * count);
    reset_peak_memory();
    [[maybe_unused]] const std::byte* first = x.bytes();
    x = {};
    CHECK_EQ(memory_stats().bytes_in_use, 0);
    CHECK_EQ(memory_stats().peak_bytes, 4 * count);
#ifndef __SANITIZE_ADDRESS__  // The pool keeps nothing there, so that a use after free shows.
    CHECK(Tensor::empty({count}).bytes() == first);
#endif
    reset_peak_memory();
    release_cached_memory();
    CHECK_EQ(memory_stats().peak_bytes, 0);
    CHECK_EQ(memory_stats().cached_bytes, 0);
  });
}

TEST_CASE("on meta a tensor has a shape and counts its bytes, but has no data") {
  simulate(1, [](World&) {
    constexpr int64_t kMillion = int64_t{1} << 20;
    const Tensor x = Tensor::full({kMillion, kMillion}, 1, DType::float32, Device::meta);
    CHECK_EQ(memory_stats(Device::meta).bytes_in_use, 4 * kMillion * kMillion);
    CHECK_EQ(x.transpose(0, 1).narrow(0, 0, 3).to(DType::int64).shape(), Shape{3, kMillion});
    CHECK_EQ(memory_stats().peak_bytes, 0);
    CHECK_ERROR(x.narrow(0, 0, 1).to_vector<float>(), "meta");
  });
}

TEST_CASE("foreign memory is read in place, never written, and released once") {
  const std::vector<float> lent = {0, 1, 2, 3, 4, 5};
  int releases = 0;
  {
    Tensor x = Tensor::from_blob(lent.data(), {2, 3}, {3, 1}, DType::float32, Device::cpu,
                                 [&] { ++releases; });
    CHECK_EQ(x.data<float>(), lent.data());
    CHECK_FALSE(x.is_writable());
    const Tensor columns = x.transpose(0, 1);
    x.mutable_data<float>()[0] = 9;
    CHECK_EQ(x.to_vector<double>(), Values{9, 1, 2, 3, 4, 5});
    CHECK_EQ(columns.to_vector<double>(), Values{0, 3, 1, 4, 2, 5});
    CHECK_EQ(releases, 0);
  }
  CHECK_EQ(releases, 1);
  const auto view = [&](const void* data, const Shape& strides) {
    return Tensor::from_blob(data, {3}, strides, DType::float32, Device::cpu, {});
  };
  CHECK_EQ(view(&lent[5], {-2}).to_vector<double>(), Values{5, 3, 1});
  CHECK_ERROR(view(lent.data(), {1, 1}), "from_blob", "strides");
  CHECK_ERROR(view(lent.data(), {int64_t{1} << 62}), "from_blob", "2^59");
  CHECK_ERROR(view(nullptr, {1}), "from_blob", "null");
}

}  // namespace
}  // namespace tessera::testing
