// The grouped product, as one dot product for each output.
#include "core/formats.h"
#include "cpu/simd/row.h"
#include "cpu/simd/steps.h"
#include "cpu/threads.h"

namespace moesaic::cpu::MOESAIC_ISA {

void gemm(Run& run, const Gemm& step) {
  const int64_t outputs = step.weights.outputs;
  const Scratch scratch = take_scratch(run, 4 * outputs);
  if (scratch.dry()) return;
  for (int32_t expert = 0; expert < step.experts; ++expert) {
    const Matrix weights = step.weights.data[expert];
    parallel_for(step.offsets[expert + 1] - step.offsets[expert], outputs * step.weights.inputs, [&](int64_t i) {
      const int64_t row = step.offsets[expert] + i;
      const Row in(step.in, step.slots != nullptr ? step.slots[row] / step.top_k : row);
      auto* sums = scratch.mine<float>();
      for (int64_t output = 0; output < outputs; ++output) {
        const Row weight(weights, output);
        Floats sum = {};
        if (step.weights.format == Format::kPlain) {
          for (int64_t column = 0; column < in.size(); column += kLanes) sum += in.get(column) * weight.get(column);
        } else {
          for (int64_t k = 0; k < in.size(); ++k) sum[0] += in.get(k)[0] * weight_at(step.weights, expert, output, k);
        }
        sums[output] = fold(sum, kSum)[0] + (step.bias ? step.bias.at(expert, output) : 0.F);
      }
      const Row result(sums, outputs);
      if (step.preactivations) convert(result, Row(step.preactivations, row));
      if (step.activated) {
        activate_row(step.activation, step.interleaved, result, Row(step.out, row));
      } else {
        convert(result, Row(step.out, row));
      }
    });
  }
}

}  // namespace moesaic::cpu::MOESAIC_ISA
