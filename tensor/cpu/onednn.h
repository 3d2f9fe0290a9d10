#pragma once

// What the kernels that call oneDNN share.

#include <string_view>

#include <omp.h>
#include <oneapi/dnnl/dnnl.hpp>

namespace tessera::detail::cpu {

inline const dnnl::engine& onednn_engine() {
  static const dnnl::engine cpu(dnnl::engine::kind::cpu, 0);
  return cpu;
}

/// Whether oneDNN has found a kernel other than its slow reference.
inline bool is_fast(const dnnl::primitive_desc& kernel) {
  return kernel && std::string_view(kernel.impl_info_str()).find("ref") == std::string_view::npos;
}

/// oneDNN sizes its team from the calling thread's setting, and every rank has a thread.
class OnednnThreads {
 public:
  explicit OnednnThreads(int threads) { omp_set_num_threads(threads); }
  OnednnThreads(const OnednnThreads&) = delete;
  OnednnThreads& operator=(const OnednnThreads&) = delete;
  ~OnednnThreads() { omp_set_num_threads(before_); }

 private:
  int before_ = omp_get_max_threads();
};

}  // namespace tessera::detail::cpu
