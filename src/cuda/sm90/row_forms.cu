#include "cuda/sm90/row_forms.cuh"

namespace moesaic::cuda::sm90 {
namespace {

constexpr int kThreads = 256;
constexpr int kRowsPerThread = 4;

// Half a warp takes one group of columns in several rows.
template <class Element, RowForm kForm>
__global__ void __launch_bounds__(kThreads) convert_kernel(const Matrix in, const Matrix out, const Matrix scales) {
  await_previous_kernel();
  const int64_t index = (int64_t{blockIdx.x} * kThreads + threadIdx.x) / kFp8Lanes;
  const int64_t groups = ceil_div(in.columns, kFp8Group);
  const int64_t first_row = index / groups * kRowsPerThread;
  const auto column = static_cast<int>(index % groups * kFp8Group + threadIdx.x % kFp8Lanes * 8);
  uint4 vectors[kRowsPerThread] = {};
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i) {
    if (first_row + i >= in.rows || column >= in.columns) continue;
    vectors[i] = *reinterpret_cast<const uint4*>(in.row<Element>(first_row + i) + column);
  }
#pragma unroll
  for (int i = 0; i < kRowsPerThread; ++i) {
    const Converted<Element, kForm> converted(vectors[i]);
    if (first_row + i < in.rows && column < in.columns) converted.store(out, scales, first_row + i, column);
  }
}

}  // namespace

void convert_rows(const Run& run, RowForm form, const Matrix& in, const Matrix& out, const Matrix& scales) {
  const int64_t threads = ceil_div(in.rows, kRowsPerThread) * ceil_div(in.columns, kFp8Group) * kFp8Lanes;
  const auto kernel = form == RowForm::kDealt        ? convert_kernel<uint16_t, RowForm::kDealt>
                      : in.dtype == DType::kBFloat16 ? convert_kernel<__nv_bfloat16, RowForm::kFp8>
                                                     : convert_kernel<__half, RowForm::kFp8>;
  launch(run, kernel, {dim3(ceil_div(threads, kThreads)), kThreads}, in, out, scales);
}

}  // namespace moesaic::cuda::sm90
