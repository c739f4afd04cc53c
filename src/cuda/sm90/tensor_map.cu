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

struct RowAxis {
  int64_t size;
  int64_t stride;  // in rows
  int box;
};

// The axes are the columns, `row_axes`, and the matrices.
CUtensorMap encode_map(const Stack& matrices, int64_t count, int box_bytes, std::initializer_list<RowAxis> row_axes) {
  static const auto encode = find_encoder();
  const Matrix& matrix = matrices.first;
  const cuuint32_t size = element_size(matrix.dtype);
  cuuint64_t sizes[5] = {static_cast<cuuint64_t>(matrix.columns)};
  cuuint64_t strides[5] = {size};
  cuuint32_t box[5] = {box_bytes / size};
  cuuint32_t rank = 1;
  const auto add_axis = [&](int64_t length, int64_t stride, int box_length) {
    sizes[rank] = length;
    strides[rank] = stride * size;
    box[rank++] = box_length;
  };
  for (const RowAxis& axis : row_axes) add_axis(axis.size, axis.stride * matrix.row_stride, axis.box);
  add_axis(count, count == 1 ? matrix.row_stride : matrices.stride, 1);

  CUtensorMap map;
  const auto try_encode = [&] {
    const cuuint32_t spacing[] = {1, 1, 1, 1, 1};
    return encode(&map, size == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT8, rank, matrix.data,
                  sizes, strides + 1, box, spacing, CU_TENSOR_MAP_INTERLEAVE_NONE,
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
  return encode_map(matrices, count, box_bytes, {{matrices.first.rows, 1, box_rows}});
}

CUtensorMap make_pairing_map(const Stack& matrices, int64_t count, int box_rows, int box_bytes) {
  const int64_t half = matrices.first.rows / 2;
  return encode_map(matrices, count, box_bytes, {{8, 1, 8}, {2, half, 2}, {half / 8, 8, box_rows / 16}});
}

}  // namespace moesaic::cuda::sm90
