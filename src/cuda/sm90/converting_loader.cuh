// Brings a few token rows into the pipeline and converts them on the way, which spares small batches a launch.
#pragma once

#include "cuda/sm90/row_forms.cuh"
#include "cuda/sm90/token_loader.cuh"

namespace moesaic::cuda::sm90 {

// Like TokenLoader. The loads pass through registers, so to hide their latency the warps take whole stages in turn,
// and each reads for as many of its stages at once as its registers hold.
template <class Element, class Tile, RowForm kForm, int kWarps>
class ConvertingLoader {
 public:
  static constexpr RowForm kStoredForm = RowForm::kPlain;
  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kTurnTakers = kWarps;
  static constexpr int kArrivals = kArrivalsOfWarp;
  static constexpr int kBoxRows = 0;
  static_assert(Tile::kTokens <= kWarpSize && Tile::kDepth == kFp8Group);

  using Stage = typename TokenLoader<Tile, kForm>::Stage;
  using Scales = typename TokenLoader<Tile, kForm>::Scales;

  __device__ __forceinline__ ConvertingLoader(const Pass& pass, const Work& work, const int32_t* slots, int /*thread*/)
      : pass_(pass), rows_(work.rows), source_(source_row(pass, slots, work.first_row + min(lane(), rows_ - 1))) {}

  template <class Ring, class Turn>
  __device__ __forceinline__ void load_all(Stage* stages, Scales* scales, Ring& ring, Turn& at) const {
    const int steps = pass_.steps;
    int first = 0;  // of the tokens of the next sweep
#pragma unroll 1
    while (at.step < steps) {
      Vectors sweeps[kInFlight / kVectors];
      read(at.step, first, sweeps);
#pragma unroll
      for (const Vectors& vectors : sweeps) {
        if (first == 0) ring.await_free(at);
        write(stages[at.slot], scales, at.slot, first + lane() / kLanes, vectors);
        first += kSweepTokens;
        if (first < rows_) continue;
        first = 0;
        ptx::fence_proxy_async(ptx::space_shared);
        ring.filled_by_warp(at);
        at.next();
        if (at.step >= steps) break;
      }
    }
  }

 private:
  static constexpr int kInFlight = 8;  // vectors
  // In one sweep a lane has this many vectors of a token, kLanes apart, over which it spreads the cost of addressing.
  static constexpr int kVectors = kForm == RowForm::kDealt ? 4 : 2;
  static constexpr int kLanes = kFp8Lanes / kVectors;  // that share a token
  static constexpr int kSweepTokens = kWarpSize / kLanes;
  using Vectors = uint4[kVectors];

  // After a stage's last token comes this warp's next stage.
  __device__ __forceinline__ void read(int step, int first, Vectors (&sweeps)[kInFlight / kVectors]) const {
    const auto* data = static_cast<const Element*>(pass_.gemm.in.data);
    const auto row_stride = static_cast<uint32_t>(pass_.gemm.in.row_stride);
    const auto columns = static_cast<uint32_t>(pass_.gemm.in.columns);
    uint32_t column = step * kFp8Group + lane() % kLanes * 8;
#pragma unroll
    for (Vectors& vectors : sweeps) {
      const int token = first + lane() / kLanes;
      const uint32_t source = __shfl_sync(kAllLanes, source_, token);
      const auto* address = reinterpret_cast<const uint4*>(data + uint64_t{source} * row_stride + column);
#pragma unroll
      for (int i = 0; i < kVectors; ++i) {
        vectors[i] = token < rows_ && column + i * kLanes * 8 < columns ? __ldcg(address + i * kLanes) : uint4{};
      }
      first = first + kSweepTokens < rows_ ? first + kSweepTokens : 0;
      column += first == 0 ? kWarps * kFp8Group : 0;
    }
  }

  __device__ __forceinline__ void write(Stage& stage, Scales* scales, int slot, unsigned token,
                                        const Vectors& v) const {
    const auto at = [&](unsigned byte) {
      return stage.lines[byte / kLineBytes] + token * kLineBytes + (byte % kLineBytes ^ token % 8 * kVectorBytes);
    };
    const unsigned place = lane() % kLanes;
    if constexpr (kForm == RowForm::kDealt) {
      static_assert(kLanes * 8 == kDealtGroup);
#pragma unroll
      for (int i = 0; i < 4 * kVectors; ++i)
        reinterpret_cast<uint32_t*>(at(i * kVectorBytes))[place] = dealt_pair(v[i / 4], i % 4);
    } else {
      const auto result = quantise_fp8<Element>(v);
#pragma unroll
      for (int i = 0; i < kVectors; ++i) *reinterpret_cast<uint2*>(at((i * kLanes + place) * 8)) = result.codes[i];
      if (place == 0) scales[slot][scale_place(token)] = result.scale;
    }
  }

  const Pass& pass_;
  int rows_;
  uint32_t source_;  // of the token that has this lane's number
};

}  // namespace moesaic::cuda::sm90
