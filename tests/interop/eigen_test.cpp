#include "tessera/interop/eigen.h"

#include "tests/support/testing.h"

namespace tessera::testing {
namespace {

TEST_CASE("a view for Eigen shares the data, and is a snapshot") {
  Tensor x = iota({3, 4});
  const auto view = to_eigen<float>(x.transpose(0, 1).narrow(0, 1, 2, 2));
  CHECK(view.data() == x.data<float>() + 1);
  CHECK((view.rows() == 2 && view.cols() == 3 && view(1, 2) == 11));
  x.mutable_data<float>()[11] = -1;
  CHECK(view(1, 2) == 11);
  CHECK(to_eigen<float>(iota({3}).narrow(0, 2, 3, -1))(0, 0) == 2);
  CHECK(to_eigen<float>(iota({1, 2}).expand({3, 2}))(2, 1) == 1);
  CHECK(to_eigen<float>(iota({0, 2})).size() == 0);
  CHECK_ERROR(to_eigen<double>(x), "float32, not float64");
  CHECK_ERROR(to_eigen<float>(iota({1, 2, 3})), "to_eigen", "[1, 2, 3]");
}

TEST_CASE("complex matrices pass to Eigen and back") {
  using Number = std::complex<float>;
  const Tensor z = Tensor::from<Number>({{1, 2}, {0, -1}}, {1, 2});
  const Tensor adjoint = from_eigen(Eigen::MatrixXcf(to_eigen<Number>(z).adjoint()));
  CHECK(identical(adjoint, Tensor::from<Number>({{1, -2}, {0, 1}}, {2, 1})));
}

TEST_CASE("Eigen writes in place, and no other tensor sees it") {
  Tensor x = iota({2, 2});
  const float* own = x.data<float>();
  write_with_eigen<float>(x, [&](auto& map) {
    CHECK(!x.defined());
    map(1, 0) = 7;
  });
  CHECK(x.data<float>() == own);
  const Tensor before = x;
  CHECK_THROWS(write_with_eigen<float>(x, [](auto& map) {
    map(0, 0) = 9;
    throw Error("half way");
  }));
  CHECK(before.to_vector<int>() == std::vector{0, 1, 7, 3});
  CHECK(x.to_vector<int>() == std::vector{9, 1, 7, 3});
}

TEST_CASE("a tensor takes over or views Eigen's memory, in either order of storage") {
  Eigen::MatrixXd matrix(2, 3);
  matrix << 0, 1, 2, 3, 4, 5;
  Tensor block = view_of_eigen(matrix.rightCols(2));
  CHECK(block.data<double>() == &matrix(0, 1));
  CHECK(view_of_eigen(matrix.row(1)).to_vector<int>() == std::vector{3, 4, 5});
  block.mutable_data<double>()[0] = -1;
  CHECK(block.to_vector<int>() == std::vector{-1, 2, 4, 5});

  const double* memory = matrix.data();
  const Tensor owner = from_eigen(std::move(matrix));
  CHECK(owner.data<double>() == memory);
  CHECK(identical(owner, iota({2, 3}, DType::float64)));
}

}  // namespace
}  // namespace tessera::testing
