#include <cmath>
#include <sstream>

#include "tessera/tessera.h"

#include "tests/support/testing.h"
#include "tests/support/traffic.h"

namespace tessera::testing {
namespace {

template <class... Values>
std::string streamed(const Values&... values) {
  std::ostringstream out;
  ((out << values << ';'), ...);
  return out.str();
}

TEST_CASE("shapes, dtypes, devices and placements print with <<") {
  CHECK_EQ(streamed(Shape{2, 3}, Dims{-1}, DType::bfloat16, Device::meta, ReduceOp::max),
           "[2, 3];[-1];bfloat16;meta;max;");
  CHECK_EQ(
      streamed(Placements{Shard(0), Replicate()}, Partial(), Split::zigzag(), Runs::range(2, 5)),
      "(Shard(0), Replicate);Partial(sum);zigzag;2:5;");
}

TEST_CASE("a tensor prints in aligned rows, in one notation") {
  const auto of = [](const std::vector<double>& values) { return to_string(Tensor::from(values)); };
  CHECK_EQ(of({0.5, -12}), "float64[2] [  0.5000, -12.0000]");
  CHECK_EQ(of({1, -NAN, -INFINITY}), "float64[3] [  1.,  nan, -inf]");
  CHECK_EQ(of({1e-5, 1}), "float64[2] [1.0000e-05, 1.0000e+00]");
  CHECK_EQ(of({}), "float64[0] []");
  CHECK_EQ(to_string(Tensor::full({}, 2.5)), "float32[] 2.5000");
  CHECK_EQ(to_string(iota({2}, DType::boolean)), "bool[2] [false,  true]");
  CHECK_EQ(to_string(iota({2, 2, 3}, DType::int32)),
           "int32[2, 2, 3]\n"
           "[[[ 0,  1,  2],\n"
           "  [ 3,  4,  5]],\n"
           "\n"
           " [[ 6,  7,  8],\n"
           "  [ 9, 10, 11]]]");
  CHECK(to_string(iota({21}, DType::int64)).ends_with("17, 18,\n 19, 20]"));
  CHECK_EQ(to_string(iota({501, 2})),
           "float32[501, 2]\n"
           "[[0.0000e+00, 1.0000e+00],\n"
           " [2.0000e+00, 3.0000e+00],\n"
           " [4.0000e+00, 5.0000e+00],\n"
           " ...,\n"
           " [9.9600e+02, 9.9700e+02],\n"
           " [9.9800e+02, 9.9900e+02],\n"
           " [1.0000e+03, 1.0010e+03]]");
  CHECK_EQ(to_string(iota({1001}, DType::int64)),
           "int64[1001] [   0,    1,    2, ...,  998,  999, 1000]");
}

RANKS_TEST("printing a large tensor moves only the elements that are shown") {
  on_ranks({4, 6}, [](World& world) {
    const DeviceMesh mesh(world, {2, -1});
    const Tensor whole = iota({70, 2, 31}, DType::int64);
    for (const char* placements : {"S0,S2", "S0,S0", "Z2,P(sum)", "R,S1", "P(max),Z0"}) {
      INFO(std::string(placements));
      const DTensor x =
          distribute_tensor(whole, mesh, parse_placements(placements), {.from_own_copy = true});
      Traffic traffic;
      CHECK(to_string(x).starts_with(to_string(whole) + " as ("));
      CHECK_LE(traffic.bytes, 2 * 6 * 2 * 6 * 8);
    }
    const DTensor vast =
        expand(unsqueeze(arange(8, mesh, {Shard(0), Shard(0)}), 1), {8, int64_t{1} << 40});
    CHECK(to_string(vast).find(" [7, 7, 7, ..., 7, 7, 7]] as") != std::string::npos);
  });
}

}  // namespace
}  // namespace tessera::testing
