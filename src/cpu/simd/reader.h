// Reads a block of one expert's weights where they lie.
#pragma once

#include "cpu/simd/encodings.h"
#include "cpu/simd/prefetch.h"

namespace moesaic::cpu::MOESAIC_ISA {

struct Range {
  int64_t first = 0;
  int64_t size = 0;

  [[nodiscard]] int64_t end() const { return first + size; }
};

struct Block {
  int32_t expert = 0;
  Range outputs;
  Range inputs;
};

// The weights of a product as rows of contiguous bytes, for one thread.
class StoredWeights {
 public:
  // Whether the stored rows are the inputs.
  static bool is_transposed(const WeightStack& weights);
  // Whether chunks can be read from column 0 and from output `second_start`. If not, only weight_at() applies.
  static bool has_chunks(const WeightStack& weights, int64_t second_start);
  // Of one stored weight.
  static int64_t bits(const WeightStack& weights);
  // For blocks of at most this size.
  static int64_t scratch_bytes(const WeightStack& weights, int64_t outputs, int64_t inputs);

  StoredWeights(const WeightStack& weights, char* scratch, int64_t scratch_bytes);

  [[nodiscard]] const WeightStack& stack() const { return weights_; }
  [[nodiscard]] Rectangle codes(const Block& block) const;

  // A block's scales and zero points as floats, with the global scale multiplied in.
  struct Scales {
    const float* scales = nullptr;
    const float* zeros = nullptr;           // optional
    const uint32_t* lane_blocks = nullptr;  // the block of each lane of each chunk
    int64_t corner = 0;                     // a block's index is corner + row * stride + block
    int64_t stride = 0;
    int64_t first_block = 0;
  };
  // The result lasts until the next call.
  [[nodiscard]] Scales decode_scales(const Block& block) const;
  // Transposes each square of kLanes rows and blocks of that result, in place.
  void turn_scales(const Block& block) const;

 private:
  [[nodiscard]] Range rows(const Block& block) const { return transposed_ ? block.inputs : block.outputs; }
  [[nodiscard]] Range columns(const Block& block) const { return transposed_ ? block.outputs : block.inputs; }
  [[nodiscard]] Range scale_columns(const Block& block) const;

  const WeightStack& weights_;
  bool transposed_;
  uint32_t* lane_blocks_ = nullptr;
  float* scales_ = nullptr;
  float* zeros_ = nullptr;
};

// Rows and chunks count from the block's corner.
template <class Encoding>
class Reader {
 public:
  using Codes = typename Encoding::Codes;
  static constexpr int kPhases = Encoding::kPhases;

  Reader(const StoredWeights& weights, const Block& block) : area_(weights.codes(block)) {
    if constexpr (Encoding::kScaled) scales_ = weights.decode_scales(block);
  }

  // A reader whose row i is row first + i * step of this one.
  [[nodiscard]] MOESAIC_INLINE Reader rows_from(int64_t first, int64_t step) const {
    Reader result = *this;
    result.area_.data = address(first);
    result.area_.stride *= step;
    result.scales_.corner += first * scales_.stride;
    result.scales_.stride *= step;
    return result;
  }

  // Hides the new address from the compiler, which would keep an offset for each row on the stack.
  MOESAIC_INLINE void next_row() {
    area_.data += area_.stride;
    scales_.corner += scales_.stride;
    asm("" : "+r"(area_.data));
  }

  [[nodiscard]] const char* address(int64_t row, int64_t chunk = 0) const {
    return area_.data + row * area_.stride + chunk * kChunkBytes;
  }
  [[nodiscard]] const Encoding& encoding() const { return encoding_; }
  [[nodiscard]] int64_t rows() const { return area_.rows; }
  [[nodiscard]] int64_t chunks() const { return ceil_div(area_.bytes, kChunkBytes); }
  [[nodiscard]] int64_t whole_chunks() const { return area_.bytes / kChunkBytes; }

  // A chunk that is not whole ends in zero bytes.
  template <bool kWhole>
  [[nodiscard]] MOESAIC_INLINE Codes codes(int64_t row, int64_t chunk) const {
    const char* bytes = address(row, chunk);
    return kWhole ? load<Codes>(bytes) : load_first<Codes>(bytes, area_.bytes - chunk * kChunkBytes);
  }

  [[nodiscard]] bool has_zeros() const { return scales_.zeros != nullptr; }
  [[nodiscard]] MOESAIC_INLINE Floats scales(int64_t row, int64_t chunk) const {
    return by_lane(scales_.scales, row, chunk);
  }

  // A chunk's numbers less their zero points, by phase.
  MOESAIC_INLINE void decode(Codes codes, int64_t row, int64_t chunk, Floats (&phases)[kPhases]) const {
    decode_with(codes, phases, [&](const float* values) { return by_lane(values, row, chunk); });
  }
  // The weights that a chunk stands for, by phase.
  MOESAIC_INLINE void dequantise(Codes codes, int64_t row, int64_t chunk, Floats (&phases)[kPhases]) const {
    apply(codes, phases, [&](const float* values) { return by_lane(values, row, chunk); });
  }
  // The same for the codes of one lane of the first kLanes rows, after StoredWeights::turn_scales().
  MOESAIC_INLINE void dequantise_lane(Codes codes, int64_t chunk, int lane, Floats (&phases)[kPhases]) const {
    if constexpr (!Encoding::kScaled) return dequantise(codes, 0, 0, phases);
    const uint64_t block = scales_.lane_blocks[chunk * kLanes + lane] - scales_.first_block;
    const int64_t index =
        scales_.corner + scales_.first_block + block % kLanes * scales_.stride + block / kLanes * kLanes;
    apply(codes, phases, [&](const float* values) { return load<Floats>(values + index); });
  }

 private:
  static constexpr int64_t kChunkBytes = sizeof(Codes);

  template <class Select>
  MOESAIC_INLINE void decode_with(Codes codes, Floats (&phases)[kPhases], const Select& select) const {
    MOESAIC_UNROLL
    for (int i = 0; i < kPhases; ++i) phases[i] = encoding_.phase(codes, i);
    if (Encoding::kScaled && has_zeros()) {
      const Floats zero = select(scales_.zeros);
      MOESAIC_UNROLL
      for (Floats& phase : phases) phase -= zero;
    }
  }

  template <class Select>
  MOESAIC_INLINE void apply(Codes codes, Floats (&phases)[kPhases], const Select& select) const {
    decode_with(codes, phases, select);
    if constexpr (Encoding::kScaled) {
      const Floats scale = select(scales_.scales);
      MOESAIC_UNROLL
      for (Floats& phase : phases) phase *= scale;
    }
  }

  MOESAIC_INLINE Floats by_lane(const float* values, int64_t row, int64_t chunk) const {
    const uint32_t* blocks = scales_.lane_blocks + chunk * kLanes;
    const float* first = values + (scales_.corner + blocks[0] + row * scales_.stride);
    return look_up(load<Floats>(first), load<Words>(blocks) - blocks[0]);
  }

  Encoding encoding_;
  Rectangle area_;
  StoredWeights::Scales scales_;
};

}  // namespace moesaic::cpu::MOESAIC_ISA
