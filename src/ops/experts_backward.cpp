// The gradients of experts(), with P the pre-activations and w the routing weights:
//
//   d_out --gather, * w2--> V --ActivateBackward(P, w)--> dP --* w1--> Q --combine--> d_x
//                                 |        |              +--dP^T * gathered x--> d_w1
//                                 |        +--> w * a --gathered d_out^T * (w * a)--> d_w2
//                                 +--> <V, a> --SlotDots--> d_weights
//
// With the weight on the input, w * x takes the place of x and 1 that of w, and d_weights is <x, Q>.
#include "moesaic/backward.h"
#include "ops/options.h"
#include "ops/parameter_gradients.h"

namespace moesaic {
namespace {

// The product that carries a gradient back through `forward`, without its rows.
Gemm reversed(const Checker& check, const char* name, Weights weights, const Gemm& forward) {
  weights.transposed = !weights.transposed;
  return {.experts = forward.experts,
          .offsets = forward.offsets,
          .weights = check_weights(check, name, weights, forward.in.dtype),
          .likely_share = forward.likely_share};
}

class ExpertsBackward {
 public:
  ExpertsBackward(const Call& call, const ExpertsBackwardArgs& args)
      : call_(call),
        run_(call.run),
        backend_(call.backend),
        on_input_(args.experts.weight_on_input),
        first_(call.check, args.accumulate),
        second_(call.check, args.accumulate) {
    check_inputs(call.check, args);
    check_outputs(call.check, args);
  }

  void run() {
    backend_.sort(run_, sort_);
    find_preactivations();
    const ActivateBackward activation = through_second_product();
    first_.compute(call_, up_, {activation.d_preactivations}, {up_.in, up_.slots, up_.top_k});
    if (wants_d_rows()) {
      up_reversed_.in = activation.d_preactivations;
      up_reversed_.out = take_rows(x_.columns);
      backend_.gemm(run_, up_reversed_);
    }
    if (d_x_) {
      backend_.combine(run_,
                       {up_reversed_.out, row_map(), weights_, has_identity() ? d_out_ : Matrix{}, on_input_, d_x_});
    }
    if (d_weights_) backend_.slot_dots(run_, routing_weights_step(activation.dots));
  }

 private:
  void check_inputs(const Checker& check, const ExpertsBackwardArgs& args) {
    x_ = check.input("x", args.x, kFloats, {{"T"}, {"H"}});
    const Axis tokens{"T", x_.rows};
    const Projections projections = check_experts(check, args.experts, x_);
    up_ = projections.up;
    down_ = projections.down;
    const Matrix ids = check.input("ids", args.ids, kIndices, {tokens, {"k"}});
    weights_ = check.input("weights", args.weights, kFloats, {tokens, {"k", ids.columns}});
    d_out_ = check.input("d_out", args.d_out, x_.dtype, {tokens, {"H", x_.columns}});
    sort_ = sort_in_workspace(check, run_, ids, check_id_options(check, args.experts.id_options, up_.experts));
    const Shape shape = {{"T * k", sort_.rows}, {"N", up_.weights.outputs}};
    preactivations_ = check.optional("preactivations", args.preactivations, x_.dtype, shape);

    up_.offsets = down_.offsets = sort_.offsets;
    up_.likely_share = down_.likely_share = sort_.experts.local_share();
    up_.in = down_.in = x_;
    up_reversed_ = reversed(check, "w1", args.experts.w1, up_);
    down_reversed_ = reversed(check, "w2", args.experts.w2, down_);
  }

  void check_outputs(const Checker& check, const ExpertsBackwardArgs& args) {
    const Axis tokens{"T", x_.rows};
    const Axis hidden{"H", x_.columns};
    const Axis count{"E", up_.experts};
    const Axis outputs{up_.gated() ? "2I" : "I", up_.weights.outputs};
    if (args.d_x) d_x_ = check.output("d_x", args.d_x, x_.dtype, {tokens, hidden});
    if (args.d_weights) d_weights_ = check.output("d_weights", args.d_weights, kFloats, {tokens, {"k", top_k()}});
    first_.check_weights("d_w1", args.d_w1, x_.dtype, {count, outputs, hidden});
    second_.check_weights("d_w2", args.d_w2, x_.dtype, {count, hidden, {"I", down_.weights.inputs}});
    first_.check_bias("d_b1", args.d_b1, {count, outputs});
    second_.check_bias("d_b2", args.d_b2, {count, hidden});
  }

  // Also leaves the first product's input in `up_`.
  void find_preactivations() {
    if (!on_input_) {
      up_.slots = sort_.slots;
      up_.top_k = top_k();
    } else if (first_.wants_weights() || !preactivations_) {
      up_.in = take_rows(x_.columns);
      backend_.spread(run_, {x_, top_k(), sort_.row_map, sort_.slots, false, weights_, up_.in});
    }
    if (preactivations_) return;
    Gemm linear = up_;
    linear.activated = linear.interleaved = false;
    linear.out = preactivations_ = take_rows(up_.weights.outputs);
    backend_.gemm(run_, linear);
    recomputed_ = true;
  }

  ActivateBackward through_second_product() {
    down_reversed_.in = d_out_;
    down_reversed_.slots = sort_.slots;
    down_reversed_.top_k = top_k();
    down_reversed_.out = take_rows(down_.weights.inputs);
    backend_.gemm(run_, down_reversed_);

    ActivateBackward step{preactivations_, down_reversed_.out, up_.activation, up_.interleaved, sort_.slots};
    if (!on_input_) step.factors = weights_;
    if (first_.wants_any() || wants_d_rows()) {
      step.d_preactivations = recomputed_ ? preactivations_ : take_rows(up_.weights.outputs);
    }
    if (second_.wants_weights()) step.weighted = step.d_activated;
    if (d_weights_ && !on_input_) step.dots = run_.take<float>(sort_.rows);
    backend_.activate_backward(run_, step);
    second_.compute(call_, down_, {d_out_, sort_.slots, top_k()}, {step.d_activated}, step.factors);
    return step;
  }

  [[nodiscard]] SlotDots routing_weights_step(const float* dots) const {
    SlotDots step{on_input_ ? x_ : d_out_, row_map(), sort_.rows, dots};
    if (on_input_) {
      step.rows = up_reversed_.out;
    } else {
      step.biases = down_.bias;
      step.ids = sort_.ids;
      step.first_expert = sort_.experts.first;
    }
    if (has_identity()) step.identity = on_input_ ? d_out_ : x_;
    step.out = d_weights_;
    return step;
  }

  [[nodiscard]] int32_t top_k() const { return static_cast<int32_t>(sort_.ids.columns); }
  [[nodiscard]] Matrix row_map() const { return dense(sort_.row_map, DType::kInt32, x_.rows, top_k()); }
  [[nodiscard]] bool has_identity() const { return sort_.experts.identity_from < sort_.experts.total; }
  [[nodiscard]] bool wants_d_rows() const { return d_x_ || (d_weights_ && on_input_); }
  Matrix take_rows(int64_t columns) { return run_.take(x_.dtype, sort_.rows, columns); }

  const Call& call_;
  Run& run_;
  const Backend& backend_;
  bool on_input_;
  bool recomputed_ = false;
  Matrix x_, weights_, preactivations_, d_out_, d_x_, d_weights_;
  Sort sort_;
  Gemm up_, down_, up_reversed_, down_reversed_;
  ParameterGradients first_, second_;
};

void run_experts_backward(const Call& call, const ExpertsBackwardArgs& args) { ExpertsBackward(call, args).run(); }

constexpr Operator<ExpertsBackwardArgs> kExperts{
    "experts_backward", [](const ExpertsBackwardArgs& args) { return args.x.device; }, run_experts_backward};

}  // namespace

size_t workspace_size(const ExpertsBackwardArgs& args, const Context& context) {
  return kExperts.workspace_size(args, context);
}
void experts_backward(const ExpertsBackwardArgs& args, const Context& context) { kExperts(args, context); }

}  // namespace moesaic
