#include <cudaTypedefs.h>

#include <string>

#include "cuda/launch.cuh"
#include "cuda/sm90/tensor_map.h"

namespace moesaic::cuda::sm90 {
namespace {

// Looked up at run time, so that the library loads on a machine without a driver.
PFN_cuTensorMapEncodeTiled_v12000 find_encoder() {
  void* function = nullptr;
  cudaDriverEntryPointQueryResult found{};
  check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault, &found),
        "looking for cuTensorMapEncodeTiled");
  if (found != cudaDriverEntryPointSuccess) check(cudaErrorSymbolNotFound, "looking for cuTensorMapEncodeTiled");
  return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
}

}  // namespace

bool can_map(const Stack& matrices, int64_t count) {
  constexpr int64_t kStrideLimit = int64_t{1} << 40;
  const Matrix& matrix = matrices.first;
  const int64_t size = element_size(matrix.dtype);
  const auto fits = [&](int64_t stride) {
    return stride > 0 && stride * size % 16 == 0 && stride * size < kStrideLimit;
  };
  return count > 0 && matrix.rows > 0 && matrix.columns > 0 && matrix.has_vectors_of(16) && fits(matrix.row_stride) &&
         (count == 1 || fits(matrices.stride));
}

CUtensorMap make_map(const Stack& matrices, int64_t count, int box_rows, int box_bytes) {
  static const auto encode = find_encoder();
  const Matrix& matrix = matrices.first;
  const cuuint32_t size = element_size(matrix.dtype);
  const cuuint64_t sizes[] = {cuuint64_t(matrix.columns), cuuint64_t(matrix.rows), cuuint64_t(count)};
  const cuuint64_t strides[] = {cuuint64_t(matrix.row_stride) * size,
                                cuuint64_t(count == 1 ? matrix.row_stride : matrices.stride) * size};
  const cuuint32_t box[] = {box_bytes / size, cuuint32_t(box_rows), 1};
  const cuuint32_t spacing[] = {1, 1, 1};
  CUtensorMap map;
  const auto try_encode = [&] {
    return encode(&map, size == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT8, 3, matrix.data,
                  sizes, strides, box, spacing, CU_TENSOR_MAP_INTERLEAVE_NONE,
                  box_bytes == 64 ? CU_TENSOR_MAP_SWIZZLE_64B : CU_TENSOR_MAP_SWIZZLE_128B,
                  CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult status = try_encode();
  if (status == CUDA_ERROR_INVALID_CONTEXT) {  // this thread has not used the runtime yet
    int device = 0;
    check(cudaGetDevice(&device), "finding the current device");
    check(cudaSetDevice(device), "binding a thread to its device");
    status = try_encode();
  }
  if (status != CUDA_SUCCESS) {
    throw std::runtime_error("moesaic: cuTensorMapEncodeTiled failed with error " + std::to_string(status));
  }
  return map;
}

}  // namespace moesaic::cuda::sm90
