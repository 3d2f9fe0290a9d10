#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "tessera/base/handle.h"
#include "tessera/tensor/tensor.h"

namespace tessera {

struct TensorInfo {
  DType dtype;
  Shape shape;
};

/// Reads tensors, or parts of them, from safetensors files. Copies share the open files and the
/// count of bytes, and any number of threads may read at once.
class SafetensorsReader {
 public:
  /// Opens one file, an index of several (`*.json`), or a Hugging Face folder that holds either.
  /// Every header is checked here, and no data is read.
  static SafetensorsReader open(const std::string& path);

  /// In ascending order.
  std::vector<std::string> names() const;
  bool contains(const std::string& name) const;
  /// An error, like `read`, for a tensor of a dtype that Tessera lacks.
  TensorInfo info(const std::string& name) const;
  /// The path of the file that holds the tensor.
  const std::string& file_of(const std::string& name) const;

  /// The tensor, in the dtype in which it is stored.
  Tensor read(const std::string& name) const;
  /// The same as `read(name).select(selection)`, but only the selected bytes are read.
  Tensor read(const std::string& name, const Selection& selection) const;
  /// The bytes of tensor data read so far.
  int64_t bytes_read() const;

 private:
  struct State;
  explicit SafetensorsReader(std::shared_ptr<State> state) : state_(std::move(state)) {}

  static constexpr char kType[] = "SafetensorsReader";
  detail::Handle<State, kType> state_;
};

/// Writes one safetensors file. `path` holds either what it held before or the whole new file.
/// A link at `path` is replaced, and the file behind it stays.
void save_safetensors(const std::string& path, const std::map<std::string, Tensor>& tensors);

}  // namespace tessera
