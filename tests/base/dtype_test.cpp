#include <sstream>

#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

TEST_CASE("dtypes keep the numbers that files store, and their traits") {
  const std::string names[] = {"bool",    "uint8",    "int32",   "int64",
                               "float16", "bfloat16", "float32", "float64"};
  const int sizes[] = {1, 1, 4, 8, 2, 2, 4, 8};
  using enum DType;
  int number = 0;
  for (const DType dtype : {boolean, uint8, int32, int64, float16, bfloat16, float32, float64}) {
    const std::string& name = names[number];
    CHECK(static_cast<int>(dtype) == number);
    CHECK(parse_dtype(name) == dtype);
    CHECK(item_size(dtype) == sizes[number++]);
    CHECK(is_floating(dtype) == (name.find("float") != std::string::npos));
    CHECK(detail::is_half(dtype) == name.ends_with("float16"));
  }
  for (const detail::DTypeTraits& row : detail::kDTypeTraits)
    CHECK(&detail::traits_of(row.dtype) == &row);
}

TEST_CASE("promotion is that of PyTorch for all pairs") {
  // This is what torch.promote_types gives.
  std::istringstream table(R"(
    bool     uint8    int32    int64    float16  bfloat16 float32  float64  complex64  complex128
    uint8    uint8    int32    int64    float16  bfloat16 float32  float64  complex64  complex128
    int32    int32    int32    int64    float16  bfloat16 float32  float64  complex64  complex128
    int64    int64    int64    int64    float16  bfloat16 float32  float64  complex64  complex128
    float16  float16  float16  float16  float16  float32  float32  float64  complex64  complex128
    bfloat16 bfloat16 bfloat16 bfloat16 float32  bfloat16 float32  float64  complex64  complex128
    float32  float32  float32  float32  float32  float32  float32  float64  complex64  complex128
    float64  float64  float64  float64  float64  float64  float64  float64  complex128 complex128
    complex64 complex64 complex64 complex64 complex64 complex64 complex64 complex128 complex64 complex128
    complex128 complex128 complex128 complex128 complex128 complex128 complex128 complex128 complex128 complex128)");
  for (const detail::DTypeTraits& a : detail::kDTypeTraits) {
    for (const detail::DTypeTraits& b : detail::kDTypeTraits) {
      std::string wanted;
      table >> wanted;
      CHECK(to_string(promote_types(a.dtype, b.dtype)) == wanted);
    }
  }
}

}  // namespace
}  // namespace tessera::testing
