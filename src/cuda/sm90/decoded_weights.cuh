// The weight policy for FP4, INT4 and INT8: codes are decoded in registers, against 16-bit tokens.
//
//   codes ----TMA------------> stage --+
//                                      +--> decode, subtract, scale --> wgmma's register operand
//   scales --scale_loader.cuh-+
//
// What scales a whole row is applied to the sums instead, in fp32.
#pragma once

#include "cuda/sm90/scale_loader.cuh"
#include "cuda/sm90/token_loader.cuh"

namespace moesaic::cuda::sm90 {

template <class ElementType, Format kFormat, class Shape>
struct DecodedWeights {
  using Element = ElementType;
  using Tile = Shape;
  using Decoder = PairDecoder<kFormat, Element>;
  using Codes = typename Decoder::Codes;
  using Loader = WeightLoader<Tile, Codec<kFormat>::kBits>;
  using Tokens = TokenLoader<Tile, false, 1>;
  using BlockScales = ScaleLoader<Element, Decoder, Tile, Tile::kSlabs * Tile::kResident == 1 ? 6 : 2>;
  using Scales = typename BlockScales::Stage;
  static constexpr int kScaleThreads = BlockScales::kThreads;
  static constexpr int kUnits = BlockScales::kUnits;

  static __device__ __forceinline__ void prefetch(const Gemm& /*gemm*/, const Work& /*work*/, int /*thread*/) {}

  class Multiplier {
   public:
    __device__ __forceinline__ Multiplier(const Gemm& gemm, const Work& work, int /*team*/, int thread)
        : gemm_(gemm), work_(work), thread_(thread) {}

    // Fragments go in batches of two, and each batch is decoded while the one before it is being multiplied.
    template <int kWidth, class Callback>
    __device__ __forceinline__ void multiply(typename Tile::Sums& sums, const typename Loader::Stage& stage,
                                             uint64_t tokens, const Scales& scales, int /*step*/,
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
            Wgmma<Element, kWidth>::run(sums[slab_of(i)], fragments[i % 2], b);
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
        const unsigned entry = BlockScales::entry_of(row) + slab_of(i) * kMmaRows / 2;
        batch.scales[slab_of(i)] = scales.planes[0][unit][entry];
        if constexpr (Decoder::kHasZeros) batch.zeros[slab_of(i)] = scales.planes[1][unit][entry];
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
};

}  // namespace moesaic::cuda::sm90
