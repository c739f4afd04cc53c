// The grouped product for quantised weights, which are decoded on their way through shared memory.
//
//   codes --cp.async--> stage --decode, zero point, scale, in the thread that copied them--> one 16-bit panel --> sums
#include "cuda/decoders.cuh"
#include "cuda/gemm.cuh"

namespace moesaic::cuda {
namespace {

// A thread decodes runs of this many neighbouring codes, which must share a scale.
constexpr int kRun = 16;

template <class Decoder>
struct alignas(2 * sizeof(typename Decoder::Codes)) Codes {
  typename Decoder::Codes halves[2];
};

// Weights that pass has_runs(), for 16-bit activations. Scales are read one stage ahead of their use. Outputs and
// depths past the end repeat the last one's scale, so that no load needs a branch.
template <class Tile, bool kTransposed>
class PackedWeights {
 public:
  using Layout = Panel<Tile, Tile::kLeft, kTransposed>;
  static constexpr int kRunsInLine = Layout::kLineSize / kRun;
  static constexpr int kLinesAtOnce = Tile::kThreads / kRunsInLine;
  static constexpr int kRuns = Layout::kLines / kLinesAtOnce;
  static constexpr int kStageBytes = kRuns * Tile::kThreads * kVectorBytes;
  static constexpr int kScratchBytes = Layout::kBytes;

  __device__ __forceinline__ PackedWeights(const Gemm& step, int expert, const int32_t* outputs, bool)
      : weights_(step.weights),
        expert_(expert),
        codes_(static_cast<const char*>(weights_.data[expert].data)),
        own_offset_(pinned(Layout::chunk_offset(line(0), index() / 8))) {
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      outputs_[i] = max(outputs[kTransposed ? index() : line(i)], 0);
      if (!kTransposed) scale_rows_[i] = row_scales(weights_, expert, outputs_[i]);
    }
    fetch_scales(0, static_cast<int>(weights_.inputs));
  }

  __device__ __forceinline__ void start(char* stage, int depth, int end) const {
    const auto copy = [&]<int kBytes> {
      const char* first = codes_ + static_cast<unsigned>(column(depth)) / (kRun / kBytes);
      const auto row_bytes = static_cast<uint32_t>(weights_.data.first.row_stride);
#pragma unroll
      for (int i = 0; i < kRuns; ++i) {
        copy_async<kBytes>(shared_address(stage) + place(i) * kBytes,
                           first + uint64_t{static_cast<uint32_t>(row(i, depth))} * row_bytes, exists(i, depth, end));
      }
    };
    codes_per_byte(weights_.format) == 2 ? copy.template operator()<kRun / 2>() : copy.template operator()<kRun>();
  }

  __device__ __forceinline__ const char* finish(const char* stage, char* panel, int depth, int end) {
    widen_floats(weights_.scales.first.dtype, 1, scale_bits_);
    float scales[kRuns];
    __half2 zeros[kRuns];
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
      scales[i] = exists(i, depth, end) ? __uint_as_float(scale_bits_[i]) * scale_rows_[i].global : 0.F;
      zeros[i] = __float2half2_rn(static_cast<int8_t>(zero_bits_[i]));
    }
    fetch_scales(depth + Tile::kDepth, end);
    __syncthreads();  // every warp has multiplied by the panel before
    with_codec(weights_.format, [&]<class Policy>(Policy) {
      using Decoder = PairDecoder<Policy::kFormat, __half>;
      // All are read before the first store, which might overlap them for all the compiler knows.
      Codes<Decoder> codes[kRuns];
#pragma unroll
      for (int i = 0; i < kRuns; ++i) codes[i] = reinterpret_cast<const Codes<Decoder>*>(stage)[place(i)];
#pragma unroll
      for (int i = 0; i < kRuns; ++i) decode(codes[i], scales[i], zeros[i], panel, i);
    });
    return panel;
  }

 private:
  // Where this thread's runs lie: in a stage, in the panel, and in the stored matrix.
  static __device__ __forceinline__ unsigned place(int run) { return run * Tile::kThreads + threadIdx.x; }
  static __device__ __forceinline__ int line(int run) {
    return static_cast<int>(threadIdx.x / kRunsInLine) + run * kLinesAtOnce;
  }
  static __device__ __forceinline__ int index() { return static_cast<int>(threadIdx.x % kRunsInLine) * kRun; }
  __device__ __forceinline__ int row(int run, int depth) const {
    return kTransposed ? depth + line(run) : outputs_[run];
  }
  __device__ __forceinline__ int column(int depth) const { return kTransposed ? outputs_[0] : depth + index(); }
  static __device__ __forceinline__ bool exists(int run, int depth, int end) {
    return (kTransposed ? line(run) : index()) < end - depth;
  }

  // Codes less their zero point are exact in fp16, so a weight is rounded once.
  template <class Decoder>
  __device__ __forceinline__ void decode(const Codes<Decoder>& codes, float scale, __half2 zero, char* panel,
                                         int run) const {
    zero += __float2half2_rn(Decoder::kRawZero);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float values[8];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const __half2 raw = Decoder::raw(codes.halves[half], j);
        const float2 pair = __half22float2(Decoder::kHasZeros ? raw - zero : raw);
        values[j] = pair.x * scale;
        values[j + 4] = pair.y * scale;
      }
      const unsigned offset = Layout::lines_on(own_offset_ ^ half * kVectorBytes, run * kLinesAtOnce);
      *reinterpret_cast<uint4*>(panel + offset) = pack<typename Tile::Element>(values);
    }
  }

  __device__ __forceinline__ void fetch_scales(int depth, int end) {
    if constexpr (kTransposed) {
#pragma unroll
      for (int i = 0; i < kRuns; ++i) scale_rows_[i] = row_scales(weights_, expert_, min(row(i, depth), end - 1));
    }
    const int64_t block = block_column_of(weights_, kTransposed ? column(depth) : min(column(depth), end - 1));
    const int size = element_size(weights_.scales.first.dtype);
    const int64_t offset = block * weights_.scales.first.column_stride * size;
    load_values(size, scale_bits_, [&](int i) { return static_cast<const char*>(scale_rows_[i].scales) + offset; });
    if (!weights_.zeros) return;
    load_values(1, zero_bits_,
                [&](int i) { return scale_rows_[i].zeros + block * weights_.zeros.first.column_stride; });
  }

  const WeightStack& weights_;
  int expert_;
  const char* codes_;
  unsigned own_offset_;
  int32_t outputs_[kRuns];
  RowScales scale_rows_[kRuns];
  uint32_t scale_bits_[kRuns];
  uint32_t zero_bits_[kRuns] = {};
};

bool has_runs(const Gemm& step) {
  const WeightStack& w = step.weights;
  const int bytes = kRun / codes_per_byte(w.format);
  const bool cuts_run = w.transposed && step.has_halves() && w.outputs / 2 % kRun != 0;
  return w.inputs > 0 && w.data.first.row_stride <= UINT32_MAX && w.data.first.has_vectors_of(bytes) &&
         w.data.stride % bytes == 0 && shares_scale(w, kRun) && !cuts_run;
}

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
  if (step.weights.transposed) return launch_gemm<Tile, PackedWeights<Tile, true>>(run, step, true);
  launch_gemm<Tile, PackedWeights<Tile, false>>(run, step, true);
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
