#include "tests/conformance/step.h"

namespace tessera::conformance {

Scalar to_scalar(const Json& value) {
  if (value.is_string()) return std::stod(value.get<std::string>());
  if (value.is_boolean()) return value.get<bool>();
  return value.is_number_integer() ? Scalar(value.get<int64_t>()) : Scalar(value.get<double>());
}

Placements to_placements(const Json& list) {
  Placements placements;
  for (const Json& text : list) placements.push_back(parse_placement(text.get<std::string>()));
  return placements;
}

std::vector<DTensor> Step::all() const {
  std::vector<DTensor> tensors;
  for (const Json& name : args_) tensors.push_back(tensors_.at(name));
  return tensors;
}

std::optional<Scalar> Step::scalar(const char* keyword) const {
  if ((*this)(keyword).is_null()) return std::nullopt;
  return to_scalar((*this)(keyword));
}

std::optional<int64_t> Step::integer(const char* keyword) const {
  if ((*this)(keyword).is_null()) return std::nullopt;
  return (*this)(keyword).get<int64_t>();
}

DimList Step::dims(const char* keyword) const {
  Dims dims;
  for (const Json& dim : (*this)(keyword)) dims.push_back(dim);
  return dims;
}

}  // namespace tessera::conformance
