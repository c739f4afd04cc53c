// How a tile's operands get from global memory into the stages of cuda/tile_product.cuh.
//
// An operand has a Layout, takes kStageBytes of each stage and kScratchBytes besides, and has two functions:
//
//   start(stage, depth, end)            begins to fill a stage; depths from `end` on are zero
//   finish(stage, scratch, depth, end)  runs once this thread's copies have landed, and returns the finished panel
//
// A left operand that is decoded into registers has no Layout. It has fragments(stage, depth, end) in its place, and
// factor_of_row(i) for the finished sums.
//
// `rows`, in shared memory, names the matrix row behind each row of the tile, or -1.
#pragma once

#include "cuda/tile_product.cuh"

namespace moesaic::cuda {

// Makes `rows` name the rows from `first` on of a matrix that has `count`, and returns how many exist.
template <int kRows>
__device__ __forceinline__ int name_rows(int32_t (&rows)[kRows], int first, int64_t count) {
  const int existing = min(static_cast<int>(count) - first, kRows);
  const int thread = static_cast<int>(threadIdx.x);
  if (thread < kRows) rows[thread] = thread < existing ? first + thread : -1;
  return existing;
}

// Fills a panel element by element with convert(fetch(matrix row, depth)), kBatch fetches at a time.
template <class Tile, class Layout, int kBatch, class Fetch, class Convert>
__device__ __forceinline__ void fill_panel(char* panel, const int32_t* rows, int depth, int end, Fetch fetch,
                                           Convert convert) {
  using Element = typename Tile::Element;
  constexpr int kLinesAtOnce = Tile::kThreads / Layout::kLineSize;
  static_assert(kLinesAtOnce > 0 && Layout::kLines % (kBatch * kLinesAtOnce) == 0);
  const int index = static_cast<int>(threadIdx.x % Layout::kLineSize);
#pragma unroll 1
  for (int first = threadIdx.x / Layout::kLineSize; first < Layout::kLines; first += kBatch * kLinesAtOnce) {
    decltype(fetch(0, 0)) fetched[kBatch] = {};
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int line = first + i * kLinesAtOnce;
      const int32_t row = rows[Layout::kTransposed ? index : line];
      const int offset = Layout::kTransposed ? line : index;
      if (row >= 0 && offset < end - depth) fetched[i] = fetch(row, depth + offset);
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const unsigned offset = Layout::element_offset(first + i * kLinesAtOnce, index);
      *reinterpret_cast<Element*>(panel + offset) = static_cast<Element>(convert(fetched[i]));
    }
  }
}

MOESAIC_INLINE Matrix transpose(const Matrix& m) {
  return {m.data, m.columns, m.rows, m.column_stride, m.row_stride, m.dtype};
}

// Whether a matrix of rows x depths can be copied in chunks, along its depths or else (`transposed`) along its rows.
template <class Element>
bool has_chunks(const Matrix& matrix, bool transposed) {
  const Matrix lines = transposed ? transpose(matrix) : matrix;
  return lines.dtype == kDTypeOf<Element> && lines.has_vectors_of(kVectorBytes) &&
         lines.row_stride * sizeof(Element) <= UINT32_MAX;
}

// An operand's depths are its matrix's own. The other policy, for transposed operands, is SourceRows.
struct OwnDepths {
  __device__ __forceinline__ int find(int depth) const { return depth; }
};

// A matrix of rows x depths, with any strides and float dtype. It is read element by element unless `chunked`, which
// needs has_chunks() and, if kTransposed, that `rows` names each chunk's rows in an aligned run.
template <class Tile, int kRows, bool kTransposed, class Depths = OwnDepths>
class PlainOperand {
 public:
  using Layout = Panel<Tile, kRows, kTransposed>;
  static constexpr int kStageBytes = Layout::kBytes;
  static constexpr int kScratchBytes = 0;

  __device__ __forceinline__ PlainOperand(const Matrix& matrix, const int32_t* rows, bool chunked,
                                          const Depths& depths = {})
      : matrix_(matrix),
        depths_(depths),
        rows_(rows),
        chunked_(chunked),
        own_offset_(pinned(Layout::chunk_offset(line(0), chunk()))) {
#pragma unroll
    for (int i = 0; i < kOwnRows; ++i) own_rows_[i] = rows[kTransposed ? chunk() * kVectorSize<Element> : line(i)];
  }

  __device__ __forceinline__ void start(char* stage, int depth, int end) {
    if (chunked_) [[likely]] {
      copy_chunks(shared_address(stage), depth, end);
    } else if (matrix_.dtype == DType::kFloat32) {
      copy_elements<float>(stage, depth, end, [](float value) { return value; });
    } else {
      const bool bf16 = matrix_.dtype == DType::kBFloat16;
      copy_elements<uint16_t>(stage, depth, end,
                              [=](uint16_t bits) { return bf16 ? from_bf16(bits) : from_fp16(bits); });
    }
  }

  __device__ __forceinline__ const char* finish(const char* stage, char*, int, int) const { return stage; }

 private:
  using Element = typename Tile::Element;
  static constexpr int kLinesAtOnce = Tile::kThreads / Layout::kChunks;
  static constexpr int kCopies = Layout::kLines / kLinesAtOnce;
  static constexpr bool kGathers = !std::is_same_v<Depths, OwnDepths>;
  static constexpr int kOwnRows = kTransposed ? 1 : kCopies;

  static __device__ __forceinline__ int chunk() { return static_cast<int>(threadIdx.x % Layout::kChunks); }
  static __device__ __forceinline__ int line(int copy) {
    return static_cast<int>(threadIdx.x / Layout::kChunks) + copy * kLinesAtOnce;
  }

  __device__ __forceinline__ void copy_chunks(unsigned stage, int depth, int end) {
    if constexpr (kGathers) depths_.advance();
    const auto line_bytes =
        static_cast<uint32_t>((kTransposed ? matrix_.column_stride : matrix_.row_stride) * sizeof(Element));
    const int own_depth = chunk() * kVectorSize<Element>;
    const auto* column = reinterpret_cast<const char*>(static_cast<const Element*>(matrix_.data) +
                                                       (kTransposed ? own_rows_[0] : depth + own_depth));
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const int32_t row = own_rows_[kTransposed ? 0 : i];
      uint32_t source_line = kTransposed ? depth + line(i) : row;
      if constexpr (kGathers) source_line = depths_.at(i * kLinesAtOnce, line(0));
      copy_async(stage + Layout::lines_on(own_offset_, i * kLinesAtOnce), column + uint64_t{source_line} * line_bytes,
                 row >= 0 && (kTransposed ? line(i) : own_depth) < end - depth);
    }
  }

  template <class Stored, class Convert>
  __device__ __forceinline__ void copy_elements(char* stage, int depth, int end, Convert convert) const {
    if constexpr (sizeof(Stored) <= sizeof(Element)) {
      const auto fetch = [&](int row, int at) {
        return static_cast<const Stored*>(matrix_.data)[matrix_.index(row, depths_.find(at))];
      };
      fill_panel<Tile, Layout, 8>(stage, rows_, depth, end, fetch, convert);
    }
  }

  Matrix matrix_;
  Depths depths_;
  const int32_t* rows_;
  bool chunked_;
  unsigned own_offset_;
  int32_t own_rows_[kOwnRows];
};

}  // namespace moesaic::cuda
