// The grouped product for quantised weights. Where a stored row is an output, as in a checkpoint:
//
//   codes --cp.async--> stage --decode, zero point, scale--> registers --mma.sync--> sums
//
// Transposed codes are decoded into a 16-bit panel instead, which ldmatrix turns around. Scales are read one stage
// ahead of their use. Outputs and depths past the end repeat another one's scale, so that no load needs a branch.
#include "cuda/gemm.cuh"
#include "cuda/runs.cuh"

namespace moesaic::cuda {
namespace {

// Has Hopper's arithmetic: a block's scale is rounded to 16 bits, and what scales a whole row applies to the sums.
template <class Tile>
class RegisterWeights {
 public:
  static constexpr int kStageBytes = Runs<Tile>::kStageBytes;
  static constexpr int kScratchBytes = 0;

  __device__ __forceinline__ RegisterWeights(const Gemm& step, int expert, const int32_t* outputs, bool)
      : weights_(step.weights), runs_(weights_, expert) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      outputs_[i] = max(outputs[Sums<Tile>::left_row(i)], 0);
      rows_[i] = row_scales(weights_, expert, outputs_[i]);
    }
    fetch_scales(0, static_cast<int>(weights_.inputs));
    fetch_zeros(0, static_cast<int>(weights_.inputs));
  }

  __device__ __forceinline__ void start(char* stage, int depth, int end) const {
    runs_.start(
        stage, [&](int i) { return RunPlace{outputs_[i % kRows], depth + own_depth(i)}; },
        [&](int i) { return own_depth(i) < end - depth; });
  }

  __device__ __forceinline__ const char* finish(const char* stage, char*, int, int) const { return stage; }

  __device__ __forceinline__ Fragments<Tile> fragments(const char* stage, int depth, int end) {
    float scales[kRuns];
    if (scales_whole_rows(weights_)) {
      for (float& scale : scales) scale = 1;
    } else {
      runs_.get_scales(scales);
      fetch_scales(depth + Tile::kDepth, end);
    }
    Fragments<Tile> result;
    with_codec(weights_.format, [&]<class Policy>(Policy) {
#pragma unroll
      for (int i = 0; i < kRuns; i += 2) decode<Policy::kFormat>(stage, i, {scales[i], scales[i + 1]}, result);
    });
    fetch_zeros(depth + Tile::kDepth, end);
    return result;
  }

  [[nodiscard]] __device__ __forceinline__ float factor_of_row(int i) const {
    const float scale = scales_whole_rows(weights_) ? rows_[i].scale(0) : 1.F;
    const float rest =
        with_codec(weights_.format, []<class Policy>(Policy) { return DecoderOf<Policy::kFormat>::kSumFactor; });
    return scale * rows_[i].global * rest;
  }

 private:
  using Element = typename Tile::Element;
  template <Format kFormat>  // FP8's scales need fp32
  using DecoderOf = PairDecoder<kFormat, std::conditional_t<kFormat == Format::kFp8, __half, Element>>;
  static constexpr int kRuns = Runs<Tile>::kCount;
  static constexpr int kRows = Sums<Tile>::kOwnLeftRows;

  static __device__ __forceinline__ int own_depth(int run) {
    return (run / kRows * 4 + static_cast<int>(threadIdx.x % 4)) * kCodesInRun;
  }

  // The runs `first` and `first` + 1, which are the two rows of a piece.
  template <Format kFormat>
  __device__ __forceinline__ void decode(const char* stage, int first, float2 scales, Fragments<Tile>& result) const {
    using Decoder = DecoderOf<kFormat>;
    const auto upper = Runs<Tile>::template codes<Decoder>(stage, first);
    const auto lower = Runs<Tile>::template codes<Decoder>(stage, first + 1);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const CodedRows<Decoder, Element> rows{
          {pair_neighbours(upper.halves[half]), pair_neighbours(lower.halves[half])},
          round_pair<Element>(scales.x * Decoder::kScaleFactor, scales.y * Decoder::kScaleFactor),
          round_pair<Element>(runs_.template zero<Decoder>(first), runs_.template zero<Decoder>(first + 1))};
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int row = i % 2;
        const int pair = i / 4 + (i & 2);
        uint32_t& word = result.registers[first / kRows * 2 + half][first % kRows / 2][i / 4][i % 4];
        if constexpr (kFormat == Format::kFp8) {
          const float2 values = __half22float2(Decoder::raw(rows.codes[row], pair));
          const float scale = row == 0 ? scales.x : scales.y;
          word = pack_pair<Element>(values.x * scale, values.y * scale);
        } else {
          word = rows.weights(row, pair);
        }
      }
    }
  }

  __device__ __forceinline__ auto row_of() const {
    return [this](int i) -> const RowScales& { return rows_[i % kRows]; };
  }
  __device__ __forceinline__ auto block_of(int depth, int end) const {
    return [=, this](int i) { return block_column_of(weights_, min(depth + own_depth(i), end - 1)); };
  }
  __device__ __forceinline__ void fetch_scales(int depth, int end) {
    runs_.fetch_scales(row_of(), block_of(depth, end));
  }
  __device__ __forceinline__ void fetch_zeros(int depth, int end) { runs_.fetch_zeros(row_of(), block_of(depth, end)); }

  const WeightStack& weights_;
  Runs<Tile> runs_;
  int32_t outputs_[kRows];
  RowScales rows_[kRows];
};

// A run is 16 outputs at one depth. Scales apply in fp32, so a weight is rounded once.
template <class Tile>
class TransposedWeights {
 public:
  using Layout = Panel<Tile, Tile::kLeft, true>;
  static constexpr int kStageBytes = Runs<Tile>::kStageBytes;
  static constexpr int kScratchBytes = Layout::kBytes;

  __device__ __forceinline__ TransposedWeights(const Gemm& step, int expert, const int32_t* outputs, bool)
      : weights_(step.weights),
        runs_(weights_, expert),
        expert_(expert),
        output_(max(outputs[index()], 0)),
        own_offset_(pinned(Layout::chunk_offset(line(0), index() / 8))) {
    fetch(0, static_cast<int>(weights_.inputs));
  }

  __device__ __forceinline__ void start(char* stage, int depth, int end) const {
    runs_.start(
        stage, [&](int i) { return RunPlace{depth + line(i), output_}; }, [&](int i) { return line(i) < end - depth; });
  }

  __device__ __forceinline__ const char* finish(const char* stage, char* panel, int depth, int end) {
    float scales[kRuns];
    runs_.get_scales(scales);
#pragma unroll
    for (int i = 0; i < kRuns; ++i) scales[i] = line(i) < end - depth ? scales[i] * rows_[i].global : 0.F;
    const Runs<Tile> runs = runs_;  // keeps this stage's zero points, which fetch() replaces
    fetch(depth + Tile::kDepth, end);
    __syncthreads();  // every warp has multiplied by the panel before
    with_codec(weights_.format, [&]<class Policy>(Policy) {
      using Decoder = PairDecoder<Policy::kFormat, __half>;
      // All are read before the first store, which might overlap them for all the compiler knows.
      typename Runs<Tile>::template Codes<Decoder> codes[kRuns];
#pragma unroll
      for (int i = 0; i < kRuns; ++i) codes[i] = Runs<Tile>::template codes<Decoder>(stage, i);
#pragma unroll
      for (int i = 0; i < 2 * kRuns; ++i) {
        const unsigned offset = Layout::lines_on(own_offset_ ^ i % 2 * kVectorBytes, i / 2 * kLinesAtOnce);
        *reinterpret_cast<uint4*>(panel + offset) =
            decode<Decoder>(codes[i / 2].halves[i % 2], scales[i / 2], runs.template zero<Decoder>(i / 2));
      }
    });
    return panel;
  }

 private:
  static constexpr int kRuns = Runs<Tile>::kCount;
  static constexpr int kRunsInLine = Tile::kLeft / kCodesInRun;
  static constexpr int kLinesAtOnce = Tile::kThreads / kRunsInLine;

  static __device__ __forceinline__ int line(int run) {
    return static_cast<int>(threadIdx.x / kRunsInLine) + run * kLinesAtOnce;
  }
  static __device__ __forceinline__ int index() { return static_cast<int>(threadIdx.x % kRunsInLine) * kCodesInRun; }

  template <class Decoder>
  static __device__ __forceinline__ uint4 decode(typename Decoder::Codes codes, float scale, float zero) {
    float values[8];
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const __half2 raw = Decoder::raw(codes, j);
      const float2 pair = __half22float2(Decoder::kHasZeros ? raw - __float2half2_rn(zero) : raw);
      values[j] = pair.x * scale;
      values[j + 4] = pair.y * scale;
    }
    return pack<typename Tile::Element>(values);
  }

  __device__ __forceinline__ void fetch(int depth, int end) {
#pragma unroll
    for (int i = 0; i < kRuns; ++i) rows_[i] = row_scales(weights_, expert_, min(depth + line(i), end - 1));
    const auto row_of = [&](int i) -> const RowScales& { return rows_[i]; };
    const auto block_of = [&](int) { return block_column_of(weights_, output_); };
    runs_.fetch_scales(row_of, block_of);
    runs_.fetch_zeros(row_of, block_of);
  }

  const WeightStack& weights_;
  Runs<Tile> runs_;
  int expert_;
  int32_t output_;
  unsigned own_offset_;
  RowScales rows_[kRuns];
};

// Any format, blocks and strides, decoded one weight at a time.
template <class Tile>
class AnyWeights {
 public:
  using Layout = Panel<Tile, Tile::kLeft, false>;
  static constexpr int kStageBytes = Layout::kBytes;
  static constexpr int kScratchBytes = 0;

  __device__ __forceinline__ AnyWeights(const Gemm& step, int expert, const int32_t* outputs, bool)
      : weights_(step.weights), expert_(expert), outputs_(outputs) {}

  __device__ __forceinline__ void start(char* stage, int depth, int end) const {
    const auto fetch = [&](int output, int input) { return weight_at(weights_, expert_, output, input); };
    fill_panel<Tile, Layout, 1>(stage, outputs_, depth, end, fetch, [](float weight) { return weight; });
  }

  __device__ __forceinline__ const char* finish(const char* stage, char*, int, int) const { return stage; }

 private:
  const WeightStack& weights_;
  int expert_;
  const int32_t* outputs_;
};

template <class Tile>
void packed_gemm(const Run& run, const Gemm& step) {
  if (step.weights.transposed) return launch_gemm<Tile, TransposedWeights<Tile>>(run, step, true);
  using Strips = typename Tile::InStrips;  // so that each weight is decoded once
  launch_gemm<Strips, RegisterWeights<Strips>>(run, step, true);
}

}  // namespace

void quantised_gemm(const Run& run, const Gemm& step) {
  with_element(step.in.dtype, [&]<class Element>(Element) {
    if constexpr (!std::is_same_v<Element, float>) {
      if (has_runs(step)) return with_tile<Element>(step, [&]<class Tile>(Tile) { packed_gemm<Tile>(run, step); });
    }
    launch_gemm<MediumTile<Element>, AnyWeights<MediumTile<Element>>>(run, step, false);
  });
}

}  // namespace moesaic::cuda
