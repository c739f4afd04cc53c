// What one launch of the persistent kernel is to do.
#pragma once

#include <cuda.h>

#include "core/run.h"
#include "core/steps.h"

namespace moesaic::cuda::sm90 {

inline constexpr int kMmaRows = 64;

// A build for compute-sanitizer does without the two things that it cannot follow: one lane arriving at a barrier for
// its whole warp, and claiming a queue whose head was never written.
#ifdef MOESAIC_FOR_SANITIZER
inline constexpr bool kForSanitizer = true;
#else
inline constexpr bool kForSanitizer = false;
#endif

// How token rows are held for the tensor cores; see row_forms.cuh.
enum class RowForm : uint8_t { kPlain, kFp8, kDealt };

// One grouped product. A second pass reads the output of the first.
struct Pass {
  CUtensorMap weight_map;
  CUtensorMap input_map;     // set only if `maps_input`
  int32_t rows;              // of the weights in each tile, which may be fewer than it has room for
  int32_t blocks;            // tiles that cover an expert's weights
  int32_t steps;             // stages that cover the inputs
  int32_t stages_in_flight;  // see Throttle
  // How many outputs apart these are: two tiles, two pairs of a tile's runs (tile.cuh), and the two runs of a pair.
  int32_t block_stride;
  int32_t pair_stride;
  int32_t run_stride;
  Divisor by_top_k;
  bool is_swiglu;  // on two halves, and without options
  bool maps_input;
  bool converts_output;  // to the form that the second pass reads
  Gemm gemm;
  // Present where the rows of gemm.in or gemm.out are FP8.
  Matrix input_scales;
  Matrix output_scales;
};

// See queue.cuh.
struct alignas(16) QueueHead {
  uint64_t stamp;
  uint32_t tickets;
  uint32_t clearing;
};

// A batch so small that every block routes and sorts all of it, and the kernel combines it too.
struct SmallBatch {
  static constexpr int kMaxSlots = 512;
  static constexpr int kMaxTokensToRoute = 32;
  static constexpr int kMaxExperts = 1 << 22;

  bool routes;
  Matrix ids;
  ExpertIds experts;
  Route route;
  Combine combine;
};

struct Job {
  QueueHead* head;
  // For each group of rows, how many parts of its first-pass tiles are stored. The last is for the second pass.
  uint32_t* counters;
  int32_t counter_count;
  int32_t pass_count;
  int32_t borrowed_rows;  // at the end of the second pass's output, which hold input of the first
  bool is_small;
  SmallBatch small;
  Pass passes[2];
};

// A compiled variant of the kernel.
struct Kernel {
  int rows;    // weight rows in a tile
  int run;     // see TileShape
  int tokens;  // the most tokens in a tile
  int depth;   // inputs in a stage
  int weight_box_bytes;
  bool has_one_box;    // whether a tile's weights come as one box, from make_pairing_map() if they have halves
  int input_box_rows;  // 0 if it always loads row by row
  RowForm row_form;    // of the rows that it reads from memory
  bool takes_small;    // whether it can run a SmallBatch
  void (*launch)(const Run&, const Job&, int blocks);
};

}  // namespace moesaic::cuda::sm90
