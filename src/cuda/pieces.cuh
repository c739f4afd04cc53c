// Two policies for working through the rows of float matrices piece by piece, and the choice between them.
#pragma once

#include <initializer_list>

#include "cuda/element.cuh"

namespace moesaic::cuda {

template <class Element>
struct VectorPieces {
  static constexpr int kSize = kVectorSize<Element>;

  static __device__ __forceinline__ void load(const Matrix& m, int64_t row, int64_t piece, float (&values)[kSize]) {
    unpack<Element>(__ldca(reinterpret_cast<const uint4*>(m.row<Element>(row)) + piece), values);
  }
  static __device__ __forceinline__ void store(const Matrix& m, int64_t row, int64_t piece,
                                               const float (&values)[kSize]) {
    __stwb(reinterpret_cast<uint4*>(m.row<Element>(row)) + piece, pack<Element>(values));
  }
};

// For any strides and dtypes.
struct ElementPieces {
  static constexpr int kSize = 1;

  static __device__ __forceinline__ void load(const Matrix& m, int64_t row, int64_t piece, float (&values)[1]) {
    values[0] = m.at(row, piece);
  }
  static __device__ __forceinline__ void store(const Matrix& m, int64_t row, int64_t piece, const float (&values)[1]) {
    m.set(row, piece, values[0]);
  }
};

// Calls `function` with the widest policy that suits all the matrices. All but the first may be absent.
template <class Function>
void with_pieces(std::initializer_list<Matrix> matrices, Function function) {
  const DType dtype = matrices.begin()->dtype;
  for (const Matrix& matrix : matrices) {
    if (matrix && (matrix.dtype != dtype || !matrix.has_vectors_of(kVectorBytes))) return function(ElementPieces{});
  }
  with_element(dtype, [&]<class Element>(Element) { function(VectorPieces<Element>{}); });
}

}  // namespace moesaic::cuda
