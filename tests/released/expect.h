#pragma once

#include <cmath>
#include <string>
#include <vector>

#include <tessera/tessera.h>

inline void expect(bool holds, const std::string& what) {
  if (!holds) throw tessera::Error("not as released: " + what);
}

inline void expect_values(const tessera::DTensor& x, const std::vector<double>& wanted,
                          const std::string& what) {
  const std::vector<double> got = x.to_vector<double>();
  expect(got.size() == wanted.size(), "the size of " + what);
  for (size_t i = 0; i < got.size(); ++i) {
    expect(std::abs(got[i] - wanted[i]) <= 1e-5 * (1 + std::abs(wanted[i])),
           what + " has " + std::to_string(got[i]) + " for " + std::to_string(wanted[i]));
  }
}

template <class Body>
void expect_error(const Body& body, const std::string& what) {
  try {
    body();
  } catch (const tessera::Error&) {
    return;
  }
  expect(false, what + " is no error");
}

/// These are for a mesh of one dim with two ranks or more.
inline bool is_pending(const tessera::DTensor& x) {
  return x.placements() == tessera::Placements{tessera::Partial()};
}

/// A pending sum with the value `values`, whose terms differ from rank to rank.
inline tessera::DTensor pending(const tessera::DeviceMesh& mesh, std::vector<float> values,
                                const tessera::Shape& shape) {
  const auto others = static_cast<float>(mesh.size() - 1);
  for (float& value : values) value = mesh.coordinate()[0] == 0 ? value - others : 1;
  return from_local(tessera::Tensor::from(values, shape), mesh, {tessera::Partial()});
}
