#include <cmath>

#include "ops/operator.h"
#include "ops/options.h"

namespace moesaic {
namespace {

using Function = Activation::Function;

constexpr std::pair<std::string_view, Activation> kNamedActivations[] = {
    {"swiglu", {}},
    {"swiglu_clamp", {.gate_limit = 10, .up_limit = 10}},
    {"swiglu_oai", {.alpha = 1.702F, .gate_limit = 7, .up_limit = 7, .up_offset = 1}},
    {"swiglu_step", {.post_limit = 7, .up_limit = 7}},
    {"situ", {.function = Function::kSitu, .gate_beta = 4, .up_beta = 25}},
    {"geglu", {.function = Function::kGelu}},
    {"geglu_tanh", {.function = Function::kGeluTanh}},
    {"reglu2", {.function = Function::kRelu2}},
    {"relu2", {.function = Function::kRelu2, .gated = false}},
    {"silu", {.gated = false}},
    {"gelu", {.function = Function::kGelu, .gated = false}},
    {"gelu_tanh", {.function = Function::kGeluTanh, .gated = false}},
};

void run_activate(const Call& call, const ActivateArgs& args) {
  Activate step = check_activate(call.check, args.p, args.activation, args.interleaved);
  step.out = call.check.output("out", args.out, step.in.dtype, {{"M", step.out.rows}, {"I", step.out.columns}});
  call.backend.activate(call.run, step);
}

constexpr Operator<ActivateArgs> kActivate{"activate", [](const ActivateArgs& args) { return args.p.device; },
                                           run_activate};

}  // namespace

Activation Activation::named(std::string_view name) {
  for (const auto& [known, activation] : kNamedActivations) {
    if (known == name) return activation;
  }
  std::string names;
  for (const auto& entry : kNamedActivations) names.append(names.empty() ? "" : ", ").append(entry.first);
  throw std::invalid_argument("moesaic: activation is \"" + std::string(name) + "\", expected one of " + names + ".");
}

void check_activation(const Checker& check, const Activation& a) {
  const auto expect = [&](const char* name, float value, bool holds, const char* expected) {
    if (!holds) check.fail("activation.", name, " is ", value, ", expected ", expected, ".");
  };
  expect("alpha", a.alpha, std::isfinite(a.alpha), "a finite number");
  expect("up_offset", a.up_offset, std::isfinite(a.up_offset), "a finite number");
  expect("gate_beta", a.gate_beta, a.gate_beta > 0 && std::isfinite(a.gate_beta), "a finite, positive number");
  expect("up_beta", a.up_beta, a.up_beta > 0, "a positive number");
  expect("gate_limit", a.gate_limit, !std::isnan(a.gate_limit), "a number");
  expect("post_limit", a.post_limit, !std::isnan(a.post_limit), "a number");
  expect("up_limit", a.up_limit, a.up_limit >= 0, "0 or more");
}

Activate check_activate(const Checker& check, const Tensor& p, const Activation& activation, bool interleaved) {
  check_activation(check, activation);
  const Matrix in = check.input("p", p, kFloats, {{"M"}, {"N"}});
  const int halves = activation.gated ? 2 : 1;
  if (in.columns % halves != 0) check.fail("p has ", in.columns, " columns, expected an even number: gate and up.");
  return {in, activation, interleaved && activation.gated, dense(nullptr, in.dtype, in.rows, in.columns / halves)};
}

size_t workspace_size(const ActivateArgs& args, const Context& context) {
  return kActivate.workspace_size(args, context);
}
void activate(const ActivateArgs& args, const Context& context) { kActivate(args, context); }

}  // namespace moesaic
