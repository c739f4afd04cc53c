// The weight policy for FP4, INT4 and INT8: codes are decoded in registers, against 16-bit tokens.
//
//   codes ----TMA------------> stage --+
//                                      +--> decode, subtract, scale --> wgmma's register operand
//   scales --two warps, as 16 bits ---+
//
// Scales cannot come by TMA, since their rows are seldom a multiple of 16 bytes. What scales a whole row is applied to
// the sums instead, in fp32.
#pragma once

#include <cuda_fp8.h>

#include "cuda/sm90/decoders.cuh"
#include "cuda/sm90/token_loader.cuh"
#include "cuda/sm90/weight_loader.cuh"

namespace moesaic::cuda::sm90 {

// Needs contiguous rows of scales and zeros, and blocks whose width is a power of two, 16 or more, or else one block to
// a row.
template <class ElementType, Format kFormat, class Shape>
struct DecodedWeights {
  using Element = ElementType;
  using Tile = Shape;
  using Decoder = PairDecoder<kFormat, Element>;
  using Codes = typename Decoder::Codes;
  using Loader = WeightLoader<Tile, Codec<kFormat>::kBits>;
  using Tokens = TokenLoader<Tile, false, 1>;
  static constexpr int kScaleThreads = 2 * kWarpSize;
  static constexpr int kUnits = Tile::kDepth / (2 * kMmaDepth);  // a unit is two multiplies deep

  // For each unit and row, the scales of its two multiplies and then likewise the zeros. A math thread's two rows are
  // neighbours here.
  struct Scales {
    Pair<Element> entries[Decoder::kHasZeros ? 2 : 1][kUnits][Tile::kRows];

    static __device__ __forceinline__ int place(unsigned row) { return row / 16 * 16 + row % 8 * 2 + row / 8 % 2; }
  };

  template <class Ring>
  static __device__ __forceinline__ void load_scales(const Pass& pass, const Work& work, int thread, Scales* stages,
                                                     Ring& ring, typename Ring::Cursor& at) {
    const auto load = [&](auto read) { load_scales_with(read, pass, work, thread, stages, ring, at); };
    const DType dtype = pass.gemm.weights.scales.first.dtype;
    // The usual types get a loop of their own.
    if (kFormat == Format::kFp4 && dtype == DType::kFloat8E8M0) {
      load([](const void* scales, int64_t index) {
        return from_e8m0(__ldg(static_cast<const uint8_t*>(scales) + index));
      });
    } else if (kFormat == Format::kFp4 && dtype == DType::kFloat8E4M3) {
      load([](const void* scales, int64_t index) {
        return static_cast<float>(static_cast<const __nv_fp8_e4m3*>(scales)[index]);
      });
    } else if (kFormat == Format::kInt4 && element_size(dtype) == 2) {
      load([dtype](const void* scales, int64_t index) {
        const uint16_t bits = __ldg(static_cast<const uint16_t*>(scales) + index);
        return dtype == DType::kBFloat16 ? from_bf16(bits) : from_fp16(bits);
      });
    } else {
      load([dtype](const void* scales, int64_t index) { return load_scale(scales, dtype, index); });
    }
  }

  static __device__ __forceinline__ void prefetch(const Gemm& /*gemm*/, const Work& /*work*/, int /*thread*/) {}

  class Multiplier {
   public:
    __device__ __forceinline__ Multiplier(const Gemm& gemm, const Work& work, int /*team*/, int thread)
        : gemm_(gemm), work_(work), thread_(thread) {}

    // Fragments go in batches of two, and each batch is decoded while the one before it is being multiplied.
    template <int kWidth, class Callback>
    __device__ __forceinline__ void multiply(typename Tile::Sums& sums, const typename Loader::Stage& stage,
                                             uint64_t tokens, const Scales& scales, int step,
                                             Callback previous_retired) const {
      constexpr int kUnrolled = Tile::kSlabs == 1 ? kUnits : 1;
      Batch batch;
      read(batch, stage, scales, 0, 0);
#pragma unroll kUnrolled
      for (int unit = 0; unit < kUnits; ++unit) {
#pragma unroll
        for (int first = 0; first < kUnitFragments; first += 2) {
          uint32_t fragments[2][4];
          decode(batch, first, fragments);
          if (first + 2 < kUnitFragments) {
            read(batch, stage, scales, unit, first + 2);
          } else if (unit + 1 < kUnits) {
            read(batch, stage, scales, unit + 1, 0);
          }
          cute::warpgroup_arrive();
#pragma unroll
          for (int i = first; i < first + 2; ++i) {
            const unsigned k = 2 * unit + k_of(i);
            const uint64_t b = tokens + descriptor_offset<Major::K>(k, Tile::kTokens);
            Wgmma<Element, kWidth>::run(sums[slab_of(i)], fragments[i % 2], b, k_of(i) > 0 || step + unit > 0);
          }
          cute::warpgroup_commit_batch();
          cute::warpgroup_wait<1>();
          if (unit == 0 && first == 0) previous_retired();
        }
      }
    }

    __device__ __forceinline__ void finish(typename Tile::Sums& sums) const {
      scale_rows<Tile>(sums, gemm_, work_, unhoistable(thread_), Decoder::kSumFactor);
    }

   private:
    // A fragment's registers are: its first row, the row 8 below, and both again 8 inputs on.
    struct Batch {
      uint32_t codes[2][4];
      uint2 scales[Tile::kSlabs];
      uint2 zeros[Tile::kSlabs];
    };

    static constexpr int kUnitFragments = 2 * Tile::kSlabs;
    static __device__ constexpr int k_of(int fragment) { return fragment / Tile::kSlabs; }
    static __device__ constexpr int slab_of(int fragment) { return fragment % Tile::kSlabs; }

    __device__ __forceinline__ void read(Batch& batch, const typename Loader::Stage& stage, const Scales& scales,
                                         unsigned unit, int first) const {
      constexpr int kRowBytes = Loader::kBoxBytes;
      const unsigned row = Tile::row_of(thread_, 0);
      const unsigned swizzle = row * kRowBytes / kLineBytes % (kRowBytes / kVectorBytes) * kVectorBytes;
      const char* start = stage.lines[0] + row * kRowBytes + thread_ % 4 * sizeof(Codes);
#pragma unroll
      for (int i = first; i < first + 2; ++i) {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const unsigned byte = (unit * 4 + k_of(i) * 2 + j / 2) * 4 * sizeof(Codes);
          const char* vector =
              start + ((byte - byte % kVectorBytes) ^ swizzle) + (slab_of(i) * kMmaRows + j % 2 * 8) * kRowBytes;
          batch.codes[i % 2][j] = *reinterpret_cast<const Codes*>(vector + byte % kVectorBytes);
        }
        if (k_of(i) != 0) continue;
        const auto entry = [&](int kind) {
          return *reinterpret_cast<const uint2*>(
              &scales.entries[kind][unit][Scales::place(row) + slab_of(i) * kMmaRows]);
        };
        batch.scales[slab_of(i)] = entry(0);
        if constexpr (Decoder::kHasZeros) batch.zeros[slab_of(i)] = entry(1);
      }
    }

    static __device__ __forceinline__ void decode(const Batch& batch, int first, uint32_t (&fragments)[2][4]) {
#pragma unroll
      for (int i = first; i < first + 2; ++i) {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const auto entry = [&](uint2 rows) {
            const auto both = bit_cast<Pair<Element>>(j % 2 == 0 ? rows.x : rows.y);
            return k_of(i) == 0 ? Pair<Element>{both.x, both.x} : Pair<Element>{both.y, both.y};
          };
          Pair<Element> pair = Decoder::raw(batch.codes[i % 2][j]);
          if constexpr (Decoder::kHasZeros) pair = __hsub2_rn(pair, entry(batch.zeros[slab_of(i)]));
          fragments[i % 2][j] = bit_cast<uint32_t>(__hmul2_rn(pair, entry(batch.scales[slab_of(i)])));
          cute::warpgroup_fence_operand(fragments[i % 2][j]);
        }
      }
    }

    const Gemm& gemm_;
    const Work& work_;
    unsigned thread_;
  };

 private:
  static constexpr int kRowsPerThread = Tile::kRows / kScaleThreads;

  // A stage's entries for one row, from value(block). Inputs past the end take the last block's.
  template <class Value>
  static __device__ __forceinline__ void read_entries(const WeightStack& weights, int step, Value value,
                                                      uint32_t (&entries)[kUnits]) {
    const int shift = __ffs(weights.block_columns) - 1;
    const int last = static_cast<int>(weights.scales.first.columns) - 1;
    const auto value_at = [&](int k) {
      return value(min((weights.column_offset + step * Tile::kDepth + k * kMmaDepth) >> shift, last));
    };
    if ((weights.block_columns | weights.column_offset) % (2 * kMmaDepth) == 0) {
      float values[kUnits];
#pragma unroll
      for (int unit = 0; unit < kUnits; ++unit) values[unit] = value_at(2 * unit);
#pragma unroll
      for (int unit = 0; unit < kUnits; ++unit) entries[unit] = pack_pair<Element>(values[unit], values[unit]);
    } else {
#pragma unroll
      for (int unit = 0; unit < kUnits; ++unit)
        entries[unit] = pack_pair<Element>(value_at(2 * unit), value_at(2 * unit + 1));
    }
  }

  template <class Read, class Ring>
  static __device__ __forceinline__ void load_scales_with(Read read, const Pass& pass, const Work& work, int thread,
                                                          Scales* stages, Ring& ring, typename Ring::Cursor& at) {
    const WeightStack& weights = pass.gemm.weights;
    RowScales rows[kRowsPerThread];
    uint32_t entries[kRowsPerThread][2][kUnits];
#pragma unroll
    for (int i = 0; i < kRowsPerThread; ++i) {
      const int output = Tile::output_of(pass.gemm, work.block, i * kScaleThreads + thread);
      rows[i] = row_scales(weights, work.expert, max(output, 0));
      prefetch_scales(weights, rows[i]);
      for (uint32_t& entry : entries[i][0]) entry = pack_pair<Element>(Decoder::kScaleFactor, Decoder::kScaleFactor);
      if constexpr (Decoder::kHasZeros) {
        for (uint32_t& entry : entries[i][1]) entry = pack_pair<Element>(Decoder::kRawZero, Decoder::kRawZero);
      }
    }
    const int steps = pass.steps;
#pragma unroll 1
    for (int step = 0; step < steps; ++step, at.advance()) {
#pragma unroll
      for (int i = 0; i < kRowsPerThread; ++i) {
        const auto scale = [&](int block) { return read(rows[i].scales, block) * Decoder::kScaleFactor; };
        if (!scales_whole_rows(weights)) read_entries(weights, step, scale, entries[i][0]);
        if constexpr (Decoder::kHasZeros) {
          const auto zero = [&](int block) { return static_cast<float>(rows[i].zeros[block]) + Decoder::kRawZero; };
          if (weights.zeros) read_entries(weights, step, zero, entries[i][1]);
        }
      }
      ring.await_free(at);
#pragma unroll
      for (int i = 0; i < kRowsPerThread; ++i) {
#pragma unroll
        for (int entry = 0; entry < (Decoder::kHasZeros ? 2 : 1) * kUnits; ++entry) {
          stages[at.slot].entries[entry / kUnits][entry % kUnits][Scales::place(thread) + i * kScaleThreads] =
              bit_cast<Pair<Element>>(entries[i][entry / kUnits][entry % kUnits]);
        }
      }
      __syncwarp();
      if (lane() == 0) ring.filled(at);
    }
  }
};

}  // namespace moesaic::cuda::sm90
