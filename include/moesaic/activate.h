// The function between an expert's two projections.
#pragma once

#include <limits>

#include "moesaic/context.h"

namespace moesaic {

// min(function(min(gate, gate_limit)), post_limit) * (squash(clamp(up, +-up_limit)) + up_offset),
// evaluated in fp32. An ungated activation is the first factor alone. The default is SwiGLU.
struct Activation {
  enum class Function : std::uint8_t {
    kSwish,     // v * sigmoid(alpha * v)
    kGelu,      // with erf
    kGeluTanh,  // with the tanh approximation
    kRelu2,     // max(v, 0)^2
    kSitu,      // gate_beta * tanh(v / gate_beta) * sigmoid(v)
  };
  static constexpr float kNoLimit = std::numeric_limits<float>::infinity();

  Function function = Function::kSwish;
  bool gated = true;
  float alpha = 1;
  float gate_beta = 1;
  float gate_limit = kNoLimit;
  float post_limit = kNoLimit;
  float up_limit = kNoLimit;
  float up_beta = kNoLimit;  // squash(v) = up_beta * tanh(v / up_beta), which is v without a limit
  float up_offset = 0;

  // swiglu, swiglu_clamp, swiglu_oai, swiglu_step, situ, geglu, geglu_tanh, reglu2, and the ungated
  // relu2, silu, gelu and gelu_tanh, each with the constants of the models that use it.
  static Activation named(std::string_view name);

  bool operator==(const Activation&) const = default;
};

struct ActivateArgs {
  Tensor p;  // [M, 2I], or [M, I] ungated
  Activation activation = {};
  bool interleaved = false;  // gate and up alternate, instead of gate being the first half
  Tensor out;                // [M, I]
};

std::size_t workspace_size(const ActivateArgs& args, const Context& context = {});
void activate(const ActivateArgs& args, const Context& context);

}  // namespace moesaic
