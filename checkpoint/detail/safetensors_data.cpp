#include "tessera/checkpoint/detail/safetensors_data.h"

#include <algorithm>

#include "tessera/base/detail/format.h"
#include "tessera/checkpoint/detail/atomic_file.h"
#include "tessera/tensor/detail/region.h"

namespace tessera::detail {
namespace {

/// Reads the selected elements in row-major order, with one call for each stretch of the file.
class SelectionReader {
 public:
  SelectionReader(const InputFile& file, const std::string& name, const StoredTensor& stored,
                  const Selection& selection)
      : what_(text("the tensor '{}'", name)),
        file_(file),
        stored_(stored),
        selection_(selection),
        item_(item_size(*stored.dtype)),
        strides_(row_major_strides(stored.shape)),
        last_cut_(stored.shape.size() - 1) {
    while (last_cut_ >= 0 && selection[last_cut_].size() == stored.shape[last_cut_]) {
      --last_cut_;
    }
  }

  void read(std::byte* into) {
    into_ = into;
    if (last_cut_ < 0) {
      add({0, numel(stored_.shape)});
    } else {
      walk(0, 0);
    }
    flush();
  }

 private:
  void walk(int dim, int64_t base) {
    const int64_t stride = strides_[dim];
    for (const Run run : selection_[dim]) {
      if (dim == last_cut_) {
        add({base + run.begin * stride, base + run.end * stride});
      } else {
        for (int64_t i = run.begin; i < run.end; ++i) walk(dim + 1, base + i * stride);
      }
    }
  }

  void add(Run elements) {
    if (elements.begin != pending_.end) {
      flush();
      pending_.begin = elements.begin;
    }
    pending_.end = elements.end;
  }

  void flush() {
    const int64_t count = pending_.size() * item_;
    file_.read(stored_.bytes.begin + pending_.begin * item_, count, into_, what_);
    into_ += count;
  }

  std::string what_;
  const InputFile& file_;
  const StoredTensor& stored_;
  const Selection& selection_;
  int64_t item_;
  Shape strides_;
  /// The dims after this one are selected whole.
  int last_cut_;
  Run pending_;
  std::byte* into_ = nullptr;
};

}  // namespace

Tensor read_selection(const InputFile& file, const std::string& name, const StoredTensor& stored,
                      const Selection& selection) {
  Tensor part = Tensor::empty(shape_of(selection), *stored.dtype);
  if (part.numel() == 0) return part;
  std::byte* bytes = part.mutable_bytes();
  SelectionReader(file, name, stored, selection).read(bytes);
  if (part.dtype() == DType::boolean) {
    // Kernels rely on a bool being 0 or 1.
    std::replace_if(
        bytes, bytes + part.nbytes(), [](std::byte b) { return b > std::byte{1}; }, std::byte{1});
  }
  return part;
}

void write_safetensors(const std::string& path, const SafetensorsPlan& plan) {
  AtomicFile file(path);
  file.write(plan.prefix.data(), std::ssize(plan.prefix));
  for (const Tensor* tensor : plan.data) {
    const Tensor dense = tensor->to(Device::cpu).contiguous();
    file.write(dense.bytes(), dense.nbytes());
  }
  file.commit();
}

}  // namespace tessera::detail
