#include "tessera/tensor/cpu/matrix.h"
#include "tessera/tensor/cpu/onednn.h"

namespace tessera::detail::cpu {

bool prefers_onednn() {
#if defined(__AVX2__) && defined(__FMA__) && !defined(__AVX512F__)
  // With AVX2, it reads narrow operands in place, where rows a power of two apart cost a third of
  // its speed. Both products of a backward pass have them. The processor may have more than the
  // kernels were built for, though.
  static const dnnl_cpu_isa_t widest = dnnl_get_effective_cpu_isa();
  return widest != dnnl_cpu_isa_avx2 && widest != dnnl_cpu_isa_avx2_vnni;
#else
  return true;
#endif
}

bool multiply_with_onednn(const Product<float>& p, int threads) {
  const OnednnThreads team(threads);
  return dnnl_sgemm(p.a.transposed ? 'T' : 'N', p.b.transposed ? 'T' : 'N', p.m, p.n, p.k, p.alpha,
                    p.a.data, p.a.leading, p.b.data, p.b.leading, p.accumulate ? 1.0F : 0.0F, p.c,
                    p.c_leading) == dnnl_success;
}

bool has_bfloat16_instructions() {
#if defined(__x86_64__)
  // The number of an instruction set has the bits of those that it includes.
  constexpr unsigned kWanted = dnnl_cpu_isa_avx512_core_bf16;
  static const bool has_them = (dnnl_get_effective_cpu_isa() & kWanted) == kWanted;
  return has_them;
#else
  return false;
#endif
}

bool multiply_with_onednn(const Product<float, BFloat16, BFloat16>& p, int threads) {
  using Memory = dnnl::memory;
  const OnednnThreads team(threads);
  const auto format = [](int64_t rows, int64_t columns, const Matrix<BFloat16>& x) {
    return Memory::desc({rows, columns}, Memory::data_type::bf16,
                        x.transposed ? Memory::dims{1, x.leading} : Memory::dims{x.leading, 1});
  };
  const Memory::desc a = format(p.m, p.k, p.a);
  const Memory::desc b = format(p.k, p.n, p.b);
  const Memory::desc c({p.m, p.n}, Memory::data_type::f32, Memory::dims{p.c_leading, 1});
  dnnl::post_ops after;
  if (p.accumulate) after.append_sum();
  dnnl::primitive_attr attributes;
  attributes.set_post_ops(after);
  // oneDNN's own scratch memory would be shared by the threads of simulated ranks.
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  const dnnl::engine& engine = onednn_engine();
#if DNNL_VERSION_MAJOR >= 3
  const dnnl::matmul::primitive_desc kernel(engine, a, b, c, attributes, true);
#else
  const dnnl::matmul::primitive_desc kernel({a, b, c}, attributes, engine, true);
#endif
  if (p.alpha != 1 || !is_fast(kernel)) return false;
  dnnl::stream stream(engine);
  dnnl::matmul(kernel).execute(
      stream, {{DNNL_ARG_SRC, Memory(a, engine, const_cast<BFloat16*>(p.a.data))},
               {DNNL_ARG_WEIGHTS, Memory(b, engine, const_cast<BFloat16*>(p.b.data))},
               {DNNL_ARG_DST, Memory(c, engine, p.c)},
               {DNNL_ARG_SCRATCHPAD, Memory(kernel.scratchpad_desc(), engine)}});
  stream.wait();
  return true;
}

}  // namespace tessera::detail::cpu
