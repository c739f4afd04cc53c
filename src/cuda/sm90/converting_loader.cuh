// Brings a few token rows into the pipeline and converts them on the way, which spares small batches a launch.
#pragma once

#include "cuda/sm90/row_forms.cuh"
#include "cuda/sm90/token_loader.cuh"

namespace moesaic::cuda::sm90 {

// Like TokenLoader. The loads pass through registers, so the warps take whole stages in turn to hide their latency.
template <class Element, class Tile, RowForm kForm, int kWarps>
class ConvertingLoader {
 public:
  static constexpr RowForm kStoredForm = RowForm::kPlain;
  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kArrivals = 1;
  static constexpr int kBoxRows = 0;
  static_assert(Tile::kTokens <= kWarpSize && Tile::kDepth == kFp8Group);

  using Stage = typename TokenLoader<Tile, kForm>::Stage;
  using Scales = typename TokenLoader<Tile, kForm>::Scales;

  __device__ __forceinline__ ConvertingLoader(const Pass& pass, const Work& work, const int32_t* slots, int thread)
      : pass_(pass),
        rows_(work.rows),
        warp_(thread / kWarpSize),
        source_(source_row(pass.gemm, slots, work.first_row + min(lane(), rows_ - 1))) {}

  template <class Ring>
  __device__ __forceinline__ void load_all(Stage* stages, Scales* scales, Ring& ring, typename Ring::Cursor& at) const {
    ring.template take_turns<kWarps>(warp_, pass_.steps, at, [&](int step) {
#pragma unroll 1
      for (int first = 0; first < rows_; first += 2 * kInFlight) {
        uint4 vectors[kInFlight];
        read(step, first, vectors);
        ring.await_free(at);
        write(stages[at.slot], scales, at.slot, first, vectors);
      }
      ptx::fence_proxy_async(ptx::space_shared);
    });
  }

 private:
  static constexpr int kInFlight = 8;

  static __device__ __forceinline__ int token_of(int first, int i) { return first + 2 * i + lane() / kFp8Lanes; }

  __device__ __forceinline__ void read(int step, int first, uint4 (&vectors)[kInFlight]) const {
    const Matrix& in = pass_.gemm.in;
    const int column = step * kFp8Group + lane() % kFp8Lanes * 8;
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      vectors[i] = {};
      if (first + 2 * i >= rows_) break;
      const uint32_t source = __shfl_sync(kAllLanes, source_, token_of(first, i));
      if (column < in.columns) vectors[i] = __ldcg(reinterpret_cast<const uint4*>(in.row<Element>(source) + column));
    }
  }

  __device__ __forceinline__ void write(Stage& stage, Scales* scales, int slot, int first,
                                        const uint4 (&vectors)[kInFlight]) const {
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + 2 * i >= rows_) break;
      const int token = token_of(first, i);
      const auto at = [&](int byte) {
        return stage.lines[byte / kLineBytes] + token * kLineBytes + (byte % kLineBytes ^ token % 8 * kVectorBytes);
      };
      const int piece = lane() % kFp8Lanes;
      if constexpr (kForm == RowForm::kDealt) {
        *reinterpret_cast<uint4*>(at(piece * kVectorBytes)) = deal(vectors[i]);
      } else {
        const Fp8Vector result = quantise_fp8<Element>(vectors[i]);
        *reinterpret_cast<uint2*>(at(piece * 8)) = result.codes;
        if (piece == 0) scales[slot][scale_place(token)] = result.scale;
      }
    }
  }

  const Pass& pass_;
  int rows_;
  int warp_;
  uint32_t source_;  // of the token that has this lane's number
};

// The loader for weights that need their rows in another form.
template <class Element, class Tile, RowForm kForm, int kConvertingWarps>
using LoaderOfForm =
    std::conditional_t<Tile::kTokens <= kWarpSize, ConvertingLoader<Element, Tile, kForm, kConvertingWarps>,
                       TokenLoader<Tile, kForm>>;

}  // namespace moesaic::cuda::sm90
