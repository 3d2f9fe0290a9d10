#include "tessera/tensor/cuda/attention_mask.cuh"

namespace tessera::detail::cuda {
namespace {

struct SummaryArguments {
  const int64_t* documents;
  const uint8_t* visible;
  int64_t keys;
  int64_t in_row;
  int64_t count;
  MaskSummary* out;
};

__global__ void mask_summary_kernel(const __grid_constant__ SummaryArguments a) {
  for_each_item(a.count, [&](int64_t item) {
    const int64_t row = item / a.in_row * a.keys;
    const int64_t first = item % a.in_row * kSummarizedKeys;
    MaskSummary total{INT64_MAX, INT64_MIN, false, true};
    for (int64_t at = row + first; at < row + lesser(first + kSummarizedKeys, a.keys); ++at) {
      const int64_t document = a.documents ? a.documents[at] : 0;
      const bool visible = !a.visible || a.visible[at] != 0;
      total = {lesser(total.lowest_document, document), greater(total.highest_document, document),
               total.any_visible || visible, total.all_visible && visible};
    }
    a.out[item] = total;
  });
}

}  // namespace

Tensor summarize_mask(const Tensor& documents, const Tensor& visible) {
  const Shape& shape = (documents.defined() ? documents : visible).shape();
  const int64_t in_row = ceil_div(shape[1], kSummarizedKeys);
  Tensor out = Tensor::empty({shape[0], in_row, sizeof(MaskSummary)}, DType::uint8, Device::cuda);
  launch(mask_summary_kernel, thread_each(shape[0] * in_row),
         {on_gpu<int64_t>(documents), on_gpu<uint8_t>(visible), shape[1], in_row, shape[0] * in_row,
          on_gpu<MaskSummary>(out)});
  return out;
}

}  // namespace tessera::detail::cuda
