// The backward operators. For experts(), with P the pre-activations and w the routing weights:
//
//   d_out --gather, * w2--> V --ActivateBackward(P, w)--> dP --* w1--> Q --combine--> d_x
//                                 |        |              +--dP^T * gathered x--> d_w1
//                                 |        +--> w * a --gathered d_out^T * (w * a)--> d_w2
//                                 +--> <V, a> --SlotDots--> d_weights
//
// With the weight on the input, w * x takes the place of x and 1 that of w, and d_weights is <x, Q>.
#include "moesaic/backward.h"

#include "ops/operator.h"
#include "ops/options.h"

namespace moesaic {
namespace {

// The product that carries a gradient back through `forward`, without its rows.
Gemm reversed(const Checker& check, const char* name, Weights weights, const Gemm& forward) {
  weights.transposed = !weights.transposed;
  return {.experts = forward.experts,
          .offsets = forward.offsets,
          .weights = check_weights(check, name, weights, forward.in.dtype)};
}

// The optional gradients of one product's weights [E, left columns, right columns] and bias.
class ParameterGradients {
 public:
  ParameterGradients(const Checker& check, bool accumulate) : check_(check) {
    weights_.accumulate = bias_.accumulate = accumulate;
  }

  void check_weights(const char* name, const Tensor& tensor, DType activations, Shape shape) {
    if (!tensor) return;
    const DTypes dtypes = weights_.accumulate ? DTypes(DType::kFloat32) : DTypes{activations, DType::kFloat32};
    Matrix matrix = check_.output(name, tensor, dtypes, shape);
    swapped_ = matrix.column_stride != 1;
    if (swapped_) {
      std::swap(matrix.rows, matrix.columns);
      std::swap(matrix.row_stride, matrix.column_stride);
    }
    if (matrix.columns <= 1 || matrix.rows == 0) matrix.column_stride = 1;
    if (matrix.column_stride != 1) check_.fail(name, " has no stride of 1 in its last two axes, expected one.");
    const bool several = tensor.shape[0] > 1 && matrix.rows > 0 && matrix.columns > 0;
    if (several && tensor.strides[0] <= matrix.index(matrix.rows - 1, matrix.columns - 1)) {
      check_.fail(name, " has a first stride of ", tensor.strides[0], ", expected one expert after another.");
    }
    weights_.out = {matrix, several ? tensor.strides[0] : 0};
  }
  void check_bias(const char* name, const Tensor& tensor, Shape shape) {
    if (tensor) bias_.out = check_.output(name, tensor, bias_.accumulate ? DTypes(DType::kFloat32) : kFloats, shape);
  }

  [[nodiscard]] bool wants_weights() const { return static_cast<bool>(weights_.out); }
  [[nodiscard]] bool wants_any() const { return weights_.out || bias_.out; }

  // `factors` scale the rows of `d_out` for the bias; for the weights they must be in `in` already.
  void compute(const Call& call, const Gemm& forward, const RowSource& d_out, const RowSource& in,
               const Matrix& factors = {}) {
    weights_.experts = bias_.experts = forward.experts;
    weights_.offsets = bias_.offsets = forward.offsets;
    weights_.rows = (d_out.slots != nullptr ? in : d_out).matrix.rows;
    weights_.left = swapped_ ? in : d_out;
    weights_.right = swapped_ ? d_out : in;
    bias_.in = d_out;
    bias_.factors = factors;
    if (weights_.out) call.backend.weight_gradient(call.run, weights_);
    if (bias_.out) call.backend.bias_gradient(call.run, bias_);
  }

 private:
  const Checker& check_;
  WeightGradient weights_;
  BiasGradient bias_;
  bool swapped_ = false;
};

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

void run_route_backward(const Call& call, const RouteBackwardArgs& args) {
  const Checker& check = call.check;
  const Matrix logits = check.input("logits", args.logits, kFloats, {{"T"}, {"E"}});
  RouteBackward step{check_routing(check, logits, args.options)};
  const Axis tokens{"T", logits.rows};
  const Shape choices = {tokens, {"top_k + shared", step.route.top_k + step.route.shared}};
  step.route.given_ids = check.input("ids", args.ids, kIndices, choices);
  step.d_weights = check.input("d_weights", args.d_weights, kFloats, choices);
  step.route.given_ids.columns = step.d_weights.columns = step.route.top_k;
  step.d_logits = check.output("d_logits", args.d_logits, kFloats, {tokens, {"E", logits.columns}});
  step.scores = call.run.take<float>(logits.rows * step.route.top_k);
  call.backend.route_backward(call.run, step);
}

void run_grouped_gemm_backward(const Call& call, const GroupedGemmBackwardArgs& args) {
  const Checker& check = call.check;
  Gemm forward = check_grouped_product(check, args.a, args.b);
  const Axis rows{"M", forward.in.rows};
  const Axis experts{"E", forward.experts};
  const Axis inputs{"K", forward.weights.inputs};
  const Axis outputs{"N", forward.weights.outputs};
  Delimit groups = check_group_sizes(check, call.run, args.counts, args.offs, forward.experts);
  Gemm reverse{.experts = forward.experts, .offsets = groups.offsets};
  reverse.in = check.input("d_out", args.d_out, forward.in.dtype, {rows, outputs});
  reverse.weights = check_weights(check, "b", args.b, forward.in.dtype);
  forward.offsets = groups.offsets;

  groups.out = dense(nullptr, forward.in.dtype, rows.size, 0);
  if (args.d_a) groups.out = reverse.out = check.output("d_a", args.d_a, forward.in.dtype, {rows, inputs});
  ParameterGradients parameters(check, args.accumulate);
  if (args.d_b) check.expect_shape("d_b", args.d_b, {experts, inputs, outputs});
  const Tensor d_b = args.d_b ? args.d_b.transposed() : Tensor{};
  parameters.check_weights("d_b", d_b, forward.in.dtype, {experts, outputs, inputs});
  parameters.check_bias("d_bias", args.d_bias, {experts, outputs});

  call.backend.delimit(call.run, groups);
  if (args.d_a) call.backend.gemm(call.run, reverse);
  parameters.compute(call, forward, {reverse.in}, {forward.in});
}

void run_activate_backward(const Call& call, const ActivateBackwardArgs& args) {
  const Checker& check = call.check;
  const Activate forward = check_activate(check, args.p, args.activation, args.interleaved);
  const Matrix& p = forward.in;
  ActivateBackward step{.preactivations = p, .activation = args.activation, .interleaved = forward.interleaved};
  step.d_activated = check.input("d_out", args.d_out, p.dtype, {{"M", p.rows}, {"I", forward.out.columns}});
  step.d_preactivations = check.output("d_p", args.d_p, p.dtype, {{"M", p.rows}, {"N", p.columns}}, &args.p);
  call.backend.activate_backward(call.run, step);
}

void run_unpermute_backward(const Call& call, const UnpermuteBackwardArgs& args) {
  const Checker& check = call.check;
  SlotDots step;
  step.rows = check.input("rows", args.rows, kFloats, {{"R"}, {"H"}});
  step.row_count = step.rows.rows;
  step.row_map = check.input("row_map", args.row_map, kIndices, {{"T"}, {"k"}});
  const Axis tokens{"T", step.row_map.rows};
  const Shape shape = {tokens, {"H", step.rows.columns}};
  step.identity = check.optional("identity", args.identity, step.rows.dtype, shape);
  step.tokens = check.input("d_out", args.d_out, step.rows.dtype, shape);
  step.out = check.output("d_weights", args.d_weights, kFloats, {tokens, {"k", step.row_map.columns}});
  call.backend.slot_dots(call.run, step);
}

constexpr Operator<ExpertsBackwardArgs> kExperts{
    "experts_backward", [](const ExpertsBackwardArgs& args) { return args.x.device; }, run_experts_backward};
constexpr Operator<RouteBackwardArgs> kRoute{
    "route_backward", [](const RouteBackwardArgs& args) { return args.logits.device; }, run_route_backward};
constexpr Operator<GroupedGemmBackwardArgs> kGroupedGemm{
    "grouped_gemm_backward", [](const GroupedGemmBackwardArgs& args) { return args.a.device; },
    run_grouped_gemm_backward};
constexpr Operator<ActivateBackwardArgs> kActivate{
    "activate_backward", [](const ActivateBackwardArgs& args) { return args.p.device; }, run_activate_backward};
constexpr Operator<UnpermuteBackwardArgs> kUnpermute{
    "unpermute_backward", [](const UnpermuteBackwardArgs& args) { return args.rows.device; }, run_unpermute_backward};

}  // namespace

size_t workspace_size(const ExpertsBackwardArgs& args, const Context& context) {
  return kExperts.workspace_size(args, context);
}
void experts_backward(const ExpertsBackwardArgs& args, const Context& context) { kExperts(args, context); }

size_t workspace_size(const RouteBackwardArgs& args, const Context& context) {
  return kRoute.workspace_size(args, context);
}
void route_backward(const RouteBackwardArgs& args, const Context& context) { kRoute(args, context); }

size_t workspace_size(const GroupedGemmBackwardArgs& args, const Context& context) {
  return kGroupedGemm.workspace_size(args, context);
}
void grouped_gemm_backward(const GroupedGemmBackwardArgs& args, const Context& context) { kGroupedGemm(args, context); }

size_t workspace_size(const ActivateBackwardArgs& args, const Context& context) {
  return kActivate.workspace_size(args, context);
}
void activate_backward(const ActivateBackwardArgs& args, const Context& context) { kActivate(args, context); }

size_t workspace_size(const UnpermuteBackwardArgs& args, const Context& context) {
  return kUnpermute.workspace_size(args, context);
}
void unpermute_backward(const UnpermuteBackwardArgs& args, const Context& context) { kUnpermute(args, context); }

}  // namespace moesaic
