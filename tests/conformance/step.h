#pragma once

#include <functional>
#include <map>
#include <string>
#include <vector>

#include <nlohmann/json.hpp>

#include "tessera/tessera.h"

namespace tessera::conformance {

using Json = nlohmann::json;
/// What lasts for a request.
struct Tensors : std::map<std::string, DTensor> {
  std::unique_ptr<nn::Optimizer> optimizer;
};

/// A number; NaN and the infinities are strings.
Scalar to_scalar(const Json& value);
Placements to_placements(const Json& list);

/// One step of a request, with its arguments at hand.
class Step {
 public:
  Step(const Json& step, Tensors& tensors)
      : args_(step["args"]), keywords_(step["kwargs"]), tensors_(tensors) {}

  /// The tensor that an argument names; undefined for null.
  DTensor& operator[](int position) const {
    return args_[position].is_null() ? absent_ : tensors_.at(args_[position]);
  }
  TensorOrScalar value(int position) const {
    return args_[position].is_string() ? TensorOrScalar((*this)[position])
                                       : to_scalar(args_[position]);
  }
  int size() const { return static_cast<int>(args_.size()); }
  std::vector<DTensor> all() const;
  std::unique_ptr<nn::Optimizer>& optimizer() const { return tensors_.optimizer; }

  const Json& operator()(const char* keyword) const { return keywords_.at(keyword); }
  double real(const char* keyword) const { return to_scalar((*this)(keyword)).real(); }
  std::optional<Scalar> scalar(const char* keyword) const;
  std::optional<int64_t> integer(const char* keyword) const;
  int dim() const { return (*this)("dim"); }
  /// A dim, a list of them or null.
  DimList dims(const char* keyword = "dim") const;
  Reduction reduction() const {
    const Json& name = (*this)("reduction");
    return name == "none" ? Reduction::none : name == "sum" ? Reduction::sum : Reduction::mean;
  }
  Shape shape() const { return (*this)("shape").get<std::vector<int64_t>>(); }

 private:
  const Json& args_;
  const Json& keywords_;
  Tensors& tensors_;
  mutable DTensor absent_;
};

/// The results of an indexing op, and none for any other.
std::vector<DTensor> indexing_results(const std::string& op, const Step& s);
/// The results of an op of the suite `math`; none for any other op.
std::vector<DTensor> math_results(const std::string& op, const Step& s);

/// The same for the suites `spatial` and `spectral`.
std::vector<DTensor> field_results(const std::string& op, const Step& s);

/// Runs a step, and keeps its results under their names.
void run_step(const Json& step, Tensors& tensors);

}  // namespace tessera::conformance
