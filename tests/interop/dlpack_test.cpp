#include "tessera/interop/dlpack.h"

#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

TEST_CASE("every dtype goes through DLPack without a copy, with the standard's codes") {
  const std::tuple<DType, int, int> types[] = {
      {DType::boolean, 6, 8},     {DType::uint8, 1, 8},    {DType::int32, 0, 32},
      {DType::int64, 0, 64},      {DType::float16, 2, 16}, {DType::bfloat16, 4, 16},
      {DType::float32, 2, 32},    {DType::float64, 2, 64}, {DType::complex64, 5, 64},
      {DType::complex128, 5, 128}};
  for (const auto& type : types) {
    const Tensor x = iota({3, 4}, std::get<0>(type)).transpose(0, 1).narrow(0, 1, 2);
    DLManagedTensor* managed = to_dlpack(x);
    const DLTensor& out = managed->dl_tensor;
    CHECK((out.dtype.code == std::get<1>(type) && out.dtype.bits == std::get<2>(type)));
    CHECK((out.shape[0] == 2 && out.strides[0] == 1 && out.strides[1] == 4));
    const Tensor back = from_dlpack(managed);
    CHECK(back.bytes() == x.bytes());
    CHECK(identical(back, x));
  }
  for (const Tensor& x : {iota({}), iota({0, 2}), iota({3}).narrow(0, 2, 3, -1)}) {
    CHECK(identical(from_dlpack(to_dlpack(x)), x));
  }
}

TEST_CASE("a tensor without elements is exported with a null pointer") {
  for (const Tensor& x : {iota({0, 2}), iota({3, 2}).narrow(0, 1, 0)}) {
    for (DLManagedTensor* managed : {to_dlpack(x), to_writable_dlpack(Tensor(x))}) {
      CHECK(managed->dl_tensor.data == nullptr);
      CHECK(identical(from_dlpack(managed), x));
    }
  }
}

TEST_CASE("an import is released once, and never written") {
  float values[] = {9, 0, 1, 2, 3};
  int64_t shape[] = {2, 2};
  int released = 0;
  DLManagedTensor managed = {
      {values, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape, nullptr, 4},
      &released,
      [](DLManagedTensor* self) { ++*static_cast<int*>(self->manager_ctx); }};
  Tensor x = from_dlpack(&managed);
  Tensor row = x.narrow(0, 1, 1);
  CHECK(identical(x, iota({2, 2})));
  x.mutable_data<float>()[0] = 5;
  CHECK((values[1] == 0 && released == 0));
  row = {};
  CHECK(released == 1);

  managed.dl_tensor.dtype.bits = 8;
  CHECK_ERROR(from_dlpack(&managed), "from_dlpack", "8 bits");
  managed.dl_tensor.dtype.bits = 32;
  managed.dl_tensor.device.device_type = kDLOpenCL;
  CHECK_ERROR(from_dlpack(&managed), "from_dlpack", "type 4");
  CHECK(released == 1);
}

TEST_CASE("a writable export is nobody else's") {
  const Tensor kept = iota({3});
  DLManagedTensor* managed = to_writable_dlpack(Tensor(kept));
  static_cast<float*>(managed->dl_tensor.data)[0] = 7;
  CHECK(from_dlpack(managed).to_vector<int>() == std::vector{7, 1, 2});
  CHECK(identical(kept, iota({3})));
  CHECK_ERROR(to_dlpack(Tensor::empty({1}, DType::uint8, Device::meta)), "to_dlpack", "meta");
}

#ifdef DLPACK_MAJOR_VERSION
TEST_CASE("a versioned export is read-only, and another major version is released") {
  const Tensor x = iota({2, 3});
  DLManagedTensorVersioned* managed = to_versioned_dlpack(x);
  CHECK(managed->flags == DLPACK_FLAG_BITMASK_READ_ONLY);
  CHECK(identical(from_dlpack(managed), x));

  managed = to_versioned_dlpack(x);
  managed->version.major = 77;
  CHECK_FALSE(x.is_writable());
  CHECK_ERROR(from_dlpack(managed), "from_dlpack", "version 77", "released");
  CHECK(x.is_writable());
  DLManagedTensorVersioned without_deleter = {.version = {77, 0}};
  CHECK_ERROR(from_dlpack(&without_deleter), "version 77");
}
#endif

}  // namespace
}  // namespace tessera::testing
