// The weight policy for FP4, INT4 and INT8: codes are decoded in registers, against 16-bit tokens that are dealt.
//
//   codes ----TMA------------> stage --+
//                                      +--> decode, subtract, scale --> wgmma's register operand
//   scales --scale_loader.cuh-+
//
// What scales a whole row is applied to the sums instead, in fp32.
#pragma once

#include "cuda/sm90/converting_loader.cuh"
#include "cuda/sm90/epilogue.cuh"
#include "cuda/sm90/scale_loader.cuh"
#include "cuda/sm90/weight_loader.cuh"

namespace moesaic::cuda::sm90 {

template <class ElementType, Format kCodeFormat, class Shape>
struct DecodedWeights {
  using Element = ElementType;
  using Tile = Shape;
  static constexpr Format kFormat = kCodeFormat;
  using Decoder = PairDecoder<kFormat, Element>;
  using Codes = typename Decoder::Codes;
  using Loader = WeightLoader<Tile, Codec<kFormat>::kBits>;
  using Tokens = std::conditional_t<Tile::kTokens <= kWarpSize, ConvertingLoader<Element, Tile, RowForm::kDealt, 3>,
                                    TokenLoader<Tile, RowForm::kDealt>>;
  // No more warps than stages, of which a large tile has room for three if they hold zero points.
  using BlockScales =
      ScaleLoader<Element, Decoder, Tile, (Tile::kTokens > kWarpSize && kFormat == Format::kInt4) ? 3 : 4>;
  using Scales = typename BlockScales::Stage;
  using Output = Epilogue<DecodedWeights>;
  static constexpr int kScaleThreads = BlockScales::kThreads;
  static constexpr int kUnits = BlockScales::kUnits;
  static constexpr float kSumFactor = Decoder::kSumFactor;

  class Multiplier {
   public:
    __device__ __forceinline__ Multiplier(const Pass& pass, const Work& /*work*/, int /*team*/, int thread)
        : thread_(thread), half_(thread / 2 % 2 * (BlockScales::halves(pass.gemm.weights) - 1)) {}

    // A piece is one unit of one slab. Each batch of them is decoded while the one before it is being multiplied.
    template <int kWidth, class Callback>
    __device__ __forceinline__ void multiply(typename Tile::Sums& sums, const typename Loader::Stage& stage,
                                             uint64_t tokens, const Scales& scales, int /*step*/,
                                             Callback previous_retired) const {
      constexpr int kPieces = kUnits * Tile::kSlabs;
      static_assert(kPieces >= 2 * kBatch, "a batch's registers must rest while it is being multiplied");
      Piece pieces[kBatch];
      read(pieces, stage, scales, 0);
#pragma unroll
      for (int first = 0; first < kPieces; first += kBatch) {
        uint32_t fragments[kBatch][2][4];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) decode(pieces[i], fragments[i]);
        if (first + kBatch < kPieces) read(pieces, stage, scales, first + kBatch);
        cute::warpgroup_arrive();
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
#pragma unroll
          for (int k = 0; k < 2; ++k) {
            const uint64_t b = tokens + descriptor_offset<Major::K>(2 * unit_of(first + i) + k, Tile::kTokens);
            Wgmma<Element, kWidth>::run(sums[slab_of(first + i)], fragments[i][k], b);
          }
        }
        cute::warpgroup_commit_batch();
        cute::warpgroup_wait<1>();
        if (first == 0) previous_retired();
      }
    }

   private:
    using Piece = CodedRows<Decoder, Element>;

    static constexpr int kBatch = Tile::kTokens <= kWarpSize ? 2 : 1;  // any more, and ptxas lacks the registers
    static __device__ constexpr int unit_of(int piece) { return piece / Tile::kSlabs; }
    static __device__ constexpr int slab_of(int piece) { return piece % Tile::kSlabs; }

    __device__ __forceinline__ void read(Piece (&pieces)[kBatch], const typename Loader::Stage& stage,
                                         const Scales& scales, int first) const {
      constexpr int kRowBytes = Loader::kBoxBytes;
      const unsigned row = Tile::row_of(thread_, 0);
      const unsigned swizzle = row * kRowBytes / kLineBytes % (kRowBytes / kVectorBytes) * kVectorBytes;
      const unsigned start = row * kRowBytes + (thread_ % 4 * sizeof(Codes) ^ swizzle);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int unit = unit_of(first + i);
        const int slab_row = slab_of(first + i) * kMmaRows;
        const char* codes = stage.lines[0] + (start ^ unit * 4 * sizeof(Codes)) + slab_row * kRowBytes;
        pieces[i].codes[0] = *reinterpret_cast<const Codes*>(codes);
        pieces[i].codes[1] = *reinterpret_cast<const Codes*>(codes + 8 * kRowBytes);
        const unsigned word = (BlockScales::entry_of(row) + slab_row / 2) * kUnits + unit;
        pieces[i].scales = bit_cast<Pair<Element>>(scales.planes[0][half_][word]);
        if constexpr (Decoder::kHasZeros) pieces[i].zeros = bit_cast<Pair<Element>>(scales.planes[1][half_][word]);
      }
    }

    // A fragment's registers are: its first row, the row 8 below, and both again 8 places on.
    static __device__ __forceinline__ void decode(const Piece& piece, uint32_t (&fragments)[2][4]) {
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        fragments[i / 4][i % 4] = piece.weights(i % 2, i / 2);
        cute::warpgroup_fence_operand(fragments[i / 4][i % 4]);
      }
    }

    unsigned thread_;
    unsigned half_;  // of a unit, whose scales this thread needs
  };
};

}  // namespace moesaic::cuda::sm90
