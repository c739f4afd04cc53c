// What the operands for quantised weights share. A thread copies runs of neighbouring codes that have one scale, and
// decodes them itself, so no barrier comes in between.
#pragma once

#include "core/steps.h"
#include "cuda/decoders.cuh"
#include "cuda/operands.cuh"
#include "cuda/scale_batch.cuh"

namespace moesaic::cuda {

constexpr int kCodesInRun = 16;

inline bool has_runs(const Gemm& step) {
  const WeightStack& w = step.weights;
  const int bytes = kCodesInRun / codes_per_byte(w.format);
  const bool cuts_run = w.transposed && step.has_halves() && w.outputs / 2 % kCodesInRun != 0;
  return w.inputs > 0 && w.data.first.row_stride <= UINT32_MAX && w.data.first.has_vectors_of(bytes) &&
         w.data.stride % bytes == 0 && shares_scale(w, kCodesInRun) && !cuts_run;
}

// Where a run starts in an expert's stored matrix.
struct RunPlace {
  int row;
  int column;
};

// A thread's runs of one stage.
template <class Tile>
class Runs {
 public:
  static constexpr int kCount = Tile::kLeft * Tile::kDepth / kCodesInRun / Tile::kThreads;
  static constexpr int kStageBytes = kCount * Tile::kThreads * kVectorBytes;

  template <class Decoder>
  struct alignas(2 * sizeof(typename Decoder::Codes)) Codes {
    typename Decoder::Codes halves[2];
  };

  __device__ __forceinline__ Runs(const WeightStack& weights, int expert)
      : weights_(weights), codes_(static_cast<const char*>(weights.data[expert].data)) {}

  // Starts to copy run i from place_of(i), or zeros unless exists(i).
  template <class PlaceOf, class Exists>
  __device__ __forceinline__ void start(char* stage, PlaceOf place_of, Exists exists) const {
    const auto copy = [&]<int kBytes> {
      const auto row_bytes = static_cast<uint32_t>(weights_.data.first.row_stride);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const RunPlace place = place_of(i);
        const char* column = codes_ + static_cast<unsigned>(place.column) / (kCodesInRun / kBytes);
        copy_async<kBytes>(shared_address(stage) + slot(i) * kBytes,
                           column + uint64_t{static_cast<uint32_t>(place.row)} * row_bytes, exists(i));
      }
    };
    codes_per_byte(weights_.format) == 2 ? copy.template operator()<kCodesInRun / 2>()
                                         : copy.template operator()<kCodesInRun>();
  }

  template <class Decoder>
  static __device__ __forceinline__ Codes<Decoder> codes(const char* stage, int run) {
    return reinterpret_cast<const Codes<Decoder>*>(stage)[slot(run)];
  }

  // These start to load the value of run i, which lies in row_of(i) and in block_of(i) along it.
  template <class RowOf, class BlockOf>
  __device__ __forceinline__ void fetch_scales(RowOf row_of, BlockOf block_of) {
    const int size = element_size(weights_.scales.first.dtype);
    const int64_t stride = weights_.scales.first.column_stride * size;
    load_values(size, scales_,
                [&](int i) { return static_cast<const char*>(row_of(i).scales) + block_of(i) * stride; });
  }

  template <class RowOf, class BlockOf>
  __device__ __forceinline__ void fetch_zeros(RowOf row_of, BlockOf block_of) {
    if (!weights_.zeros) return;
    load_values(1, zeros_, [&](int i) { return row_of(i).zeros + block_of(i) * weights_.zeros.first.column_stride; });
  }

  __device__ __forceinline__ void get_scales(float (&scales)[kCount]) {
    widen_floats(weights_.scales.first.dtype, 1, scales_);
#pragma unroll
    for (int i = 0; i < kCount; ++i) scales[i] = __uint_as_float(scales_[i]);
  }

  // What to subtract from the decoder's raw values.
  template <class Decoder>
  [[nodiscard]] __device__ __forceinline__ float zero(int run) const {
    return static_cast<int8_t>(zeros_[run]) + Decoder::kRawZero;
  }

 private:
  static __device__ __forceinline__ unsigned slot(int run) { return run * Tile::kThreads + threadIdx.x; }

  const WeightStack& weights_;
  const char* codes_;
  uint32_t scales_[kCount];
  uint32_t zeros_[kCount] = {};
};

}  // namespace moesaic::cuda
