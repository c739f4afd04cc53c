// The weight policy for FP4, INT4 and INT8: codes are decoded in registers, against 16-bit tokens that are dealt.
//
//   codes ----TMA------------> stage --+
//                                      +--> decode, subtract, scale --> the multiply's register operand
//   scales --scale_loader.cuh-+
//
// What scales a whole row is applied to the sums instead, in fp32.
#pragma once

#include "cuda/mma.cuh"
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

    template <int kWidth, class Callback>
    __device__ __forceinline__ void multiply(typename Tile::Sums& sums, const typename Loader::Stage& stage,
                                             uint64_t tokens, const Scales& scales, int /*step*/,
                                             Callback previous_retired) const {
      if constexpr (kWidth < Tile::kUnit) {
        previous_retired();
        multiply_by_warp(sums, stage, described_address(tokens), scales);
      } else {
        multiply_by_team<kWidth>(sums, stage, tokens, scales, previous_retired);
      }
    }

   private:
    // A piece is one unit of one slab.
    using Piece = CodedRows<Decoder, Element>;
    using Fragments = uint32_t[2][4];

    static constexpr int kPieces = kUnits * Tile::kSlabs;
    static constexpr int kBatch = Tile::kTokens <= kWarpSize ? 2 : 1;  // any more, and ptxas lacks the registers
    static __device__ constexpr int unit_of(int piece) { return piece / Tile::kSlabs; }
    static __device__ constexpr int slab_of(int piece) { return piece % Tile::kSlabs; }

    // Each batch of pieces is decoded while the one before it is being multiplied.
    template <int kWidth, class Callback>
    __device__ __forceinline__ void multiply_by_team(typename Tile::Sums& sums, const typename Loader::Stage& stage,
                                                     uint64_t tokens, const Scales& scales,
                                                     Callback previous_retired) const {
      static_assert(kPieces >= 2 * kBatch, "a batch's registers must rest while it is being multiplied");
      Piece pieces[kBatch];
      read(pieces, stage, scales, 0);
#pragma unroll
      for (int first = 0; first < kPieces; first += kBatch) {
        Fragments fragments[kBatch];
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

    // For 8 tokens. mma.sync gives wgmma's bits, and a warp decodes faster when it need not keep in step with its team.
    __device__ __forceinline__ void multiply_by_warp(typename Tile::Sums& sums, const typename Loader::Stage& stage,
                                                     unsigned tokens, const Scales& scales) const {
      static_assert(kBatch == Tile::kSlabs, "a batch must be one unit");
      const unsigned token = thread_ % 8;
      const unsigned own = tokens + token * kLineBytes + (thread_ / 8 % 4 ^ token) * kVectorBytes;
#pragma unroll
      for (int unit = 0; unit < kUnits; ++unit) {
        Piece pieces[kBatch];
        read(pieces, stage, scales, unit * kBatch);
        uint32_t b[4];
        load_matrices(b, (own ^ unit % 2 * kLineBytes / 2) + unit / 2 * Tile::kTokens * kLineBytes);
#pragma unroll
        for (int slab = 0; slab < Tile::kSlabs; ++slab) {
          Fragments fragments;
          decode(pieces[slab], fragments);
#pragma unroll
          for (int k = 0; k < 2; ++k) mma<Element>(sums[slab], fragments[k], b[2 * k], b[2 * k + 1]);
        }
      }
    }

    // Where a row's `byte` lies in a stage.
    static __device__ __forceinline__ unsigned swizzled(unsigned row, unsigned byte) {
      constexpr int kRowBytes = Loader::kBoxBytes;
      return row * kRowBytes + (byte ^ row * kRowBytes / kLineBytes % (kRowBytes / kVectorBytes) * kVectorBytes);
    }

    __device__ __forceinline__ void read(Piece (&pieces)[kBatch], const typename Loader::Stage& stage,
                                         const Scales& scales, int first) const {
      const unsigned row = Tile::row_of(thread_, 0);
      constexpr int kUnitBytes = 4 * sizeof(Codes);
      const auto codes_of = [&](int piece, unsigned offset) {
        return stage.lines[0] + (offset ^ unit_of(piece) * kUnitBytes) + slab_of(piece) * kMmaRows * Loader::kBoxBytes;
      };
      if constexpr (kBatch == 2 && kUnitBytes == kVectorBytes) {  // each half of the warp names the rows of a piece
        const unsigned piece = thread_ / 16 % 2;
        const unsigned offset =
            swizzled((row & ~15) + thread_ % 16 + slab_of(piece) * kMmaRows, unit_of(piece) * kUnitBytes);
        uint32_t words[4];
        load_matrices(words, shared_address(codes_of(first, offset)));
#pragma unroll
        for (int i = 0; i < 4; ++i) pieces[i / 2].codes[i % 2] = words[i];
      } else {
#pragma unroll
        for (int i = 0; i < 2 * kBatch; ++i) {
          const char* codes = codes_of(first + i / 2, swizzled(row, thread_ % 4 * sizeof(Codes)));
          pieces[i / 2].codes[i % 2] = *reinterpret_cast<const Codes*>(codes + i % 2 * 8 * Loader::kBoxBytes);
        }
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const unsigned word =
            (BlockScales::entry_of(row) + slab_of(first + i) * kMmaRows / 2) * kUnits + unit_of(first + i);
        pieces[i].scales = bit_cast<Pair<Element>>(scales.planes[0][half_][word]);
        if constexpr (Decoder::kHasZeros) pieces[i].zeros = bit_cast<Pair<Element>>(scales.planes[1][half_][word]);
      }
    }

    // A fragment's registers are: its first row, the row 8 below, and both again 8 places on.
    static __device__ __forceinline__ void decode(const Piece& piece, Fragments& fragments) {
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
