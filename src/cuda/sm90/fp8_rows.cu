#include "cuda/sm90/fp8_rows.cuh"

namespace moesaic::cuda::sm90 {
namespace {

constexpr int kThreads = 256;
constexpr int kRowsPerThread = 4;

// Half a warp takes one group of columns in several rows.
template <class Element>
__global__ void __launch_bounds__(kThreads) quantise_kernel(const Matrix in, const Matrix codes, const Matrix scales) {
  await_previous_kernel();
  const int64_t index = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / kFp8Lanes;
  const int64_t first_row = index / scales.columns * kRowsPerThread;
  const auto column = static_cast<int>(index % scales.columns * kFp8Group + threadIdx.x % kFp8Lanes * 8);
  uint4 vectors[kRowsPerThread] = {};
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i) {
    if (first_row + i >= in.rows || column >= in.columns) continue;
    vectors[i] = *reinterpret_cast<const uint4*>(in.row<Element>(first_row + i) + column);
  }
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i) {
    store_fp8<Element>(vectors[i], codes, scales, first_row + i, column, first_row + i < in.rows);
  }
}

}  // namespace

void quantise_rows(const Run& run, const Matrix& in, const Matrix& codes, const Matrix& scales) {
  const int64_t threads = ceil_div(in.rows, kRowsPerThread) * scales.columns * kFp8Lanes;
  const auto kernel = in.dtype == DType::kBFloat16 ? quantise_kernel<__nv_bfloat16> : quantise_kernel<__half>;
  launch(run, kernel, {dim3(ceil_div(threads, kThreads)), kThreads}, in, codes, scales);
}

}  // namespace moesaic::cuda::sm90
