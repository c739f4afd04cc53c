#include "ops/operator.h"
#include "ops/options.h"

namespace moesaic {
namespace {

// Far above any real layer, and low enough that a mistaken count is refused before memory is sized by it.
constexpr int64_t kMaxExperts = 1 << 24;

Sort size_sort(const Checker& check, const Matrix& ids, const ExpertIds& experts, int64_t pad_to) {
  Sort sort{ids, experts, check.in_range("pad_to", pad_to, 1)};
  const int32_t slots = count_slots(check, ids);
  sort.rows = check.in_range("the number of rows under pad_to", permuted_rows(slots, experts.local, pad_to), 0);
  return sort;
}

void run_permute(const Call& call, const PermuteArgs& args) {
  const Checker& check = call.check;
  const Matrix ids = check.input("ids", args.ids, kIndices, {{"T"}, {"k"}});
  const Axis tokens{"T", ids.rows};
  const Axis top_k{"k", ids.columns};
  const Matrix x = check.optional("x", args.x, DTypes::any(), {tokens, {"H"}});
  const Matrix weights = check.optional("weights", args.weights, DTypes::any(), {tokens, top_k});
  const Matrix scales = check.optional("scales", args.scales, DTypes::any(), {tokens, {"C"}});
  Sort sort = size_sort(check, ids, check_id_options(check, args.id_options, args.experts), args.pad_to);

  const Axis rows{"R", sort.rows};
  sort.row_map = check.dense_output("row_map", args.row_map, DType::kInt32, {tokens, top_k}).row<int32_t>(0);
  sort.counts = check.dense_output("counts", args.counts, DType::kInt32, {{"E", args.experts}}).row<int32_t>(0);
  sort.offsets =
      check.dense_output("offsets", args.offsets, DType::kInt32, {{"E + 1", args.experts + 1}}).row<int32_t>(0);
  sort.slots = call.run.take<int32_t>(sort.rows);
  const auto spread_of = [&](const Matrix& in, const char* name, const Tensor& out, Shape shape) {
    Spread spread{in, static_cast<int32_t>(top_k.size), sort.row_map, sort.slots, shape.size() == 1};
    if (in) {
      void* data = check.dense_output(name, out, in.dtype, shape).data;
      spread.out = dense(data, in.dtype, rows.size, spread.per_slot ? 1 : in.columns);
    }
    return spread;
  };
  const Spread spreads[] = {spread_of(weights, "row_weights", args.row_weights, {rows}),
                            spread_of(scales, "row_scales", args.row_scales, {rows, {"C", scales.columns}}),
                            spread_of(x, "rows", args.rows, {rows, {"H", x.columns}})};

  call.backend.sort(call.run, sort);
  for (const Spread& spread : spreads) {
    if (spread.in) call.backend.spread(call.run, spread);
  }
}

void run_unpermute(const Call& call, const UnpermuteArgs& args) {
  const Checker& check = call.check;
  Combine combine;
  combine.rows = check.input("rows", args.rows, kFloats, {{"R"}, {"H"}});
  combine.row_map = check.input("row_map", args.row_map, kIndices, {{"T"}, {"k"}});
  count_slots(check, combine.row_map);
  const Axis tokens{"T", combine.row_map.rows};
  const Shape shape = {tokens, {"H", combine.rows.columns}};
  combine.weights = check.optional("weights", args.weights, kFloats, {tokens, {"k", combine.row_map.columns}});
  combine.identity = check.optional("identity", args.identity, combine.rows.dtype, shape);
  combine.out = check.output("out", args.out, combine.rows.dtype, shape, &args.identity);
  call.backend.combine(call.run, combine);
}

constexpr Operator<PermuteArgs> kPermute{
    "permute", [](const PermuteArgs& args) { return args.x ? args.x.device : args.ids.device; }, run_permute};
constexpr Operator<UnpermuteArgs> kUnpermute{"unpermute", [](const UnpermuteArgs& args) { return args.rows.device; },
                                             run_unpermute};

}  // namespace

int64_t permuted_rows(int64_t slots, int64_t experts, int64_t pad_to) {
  Run run("permute", 0);
  const Checker check(run, {});
  check.in_range("the number of ids, T * k,", slots, 0);
  check.in_range("num_experts", experts, 0, kMaxExperts);
  check.in_range("pad_to", pad_to, 1);
  return (slots + std::min(slots, experts) * (pad_to - 1)) / pad_to * pad_to;
}

ExpertIds check_id_options(const Checker& check, const IdOptions& options, int64_t local_experts) {
  ExpertIds ids;
  ids.local = check.in_range("the number of experts", local_experts, 0, kMaxExperts);
  if (options.num_experts == -1 && (options.first_expert != 0 || options.identity_from != -1)) {
    check.fail("num_experts is missing; first_expert and identity_from need it.");
  }
  ids.total = check.in_range("num_experts", options.num_experts == -1 ? ids.local : options.num_experts, ids.local);
  ids.first = check.in_range("first_expert", options.first_expert, 0, ids.total - ids.local);
  ids.identity_from =
      check.in_range("identity_from", options.identity_from == -1 ? ids.total : options.identity_from, 0, ids.total);
  return ids;
}

Sort sort_in_workspace(const Checker& check, Run& run, const Matrix& ids, const ExpertIds& experts) {
  Sort sort = size_sort(check, ids, experts, 1);
  sort.row_map = run.take<int32_t>(sort.rows);
  sort.slots = run.take<int32_t>(sort.rows);
  sort.offsets = run.take<int32_t>(experts.local + 1);
  return sort;
}

size_t workspace_size(const PermuteArgs& args, const Context& context) {
  return kPermute.workspace_size(args, context);
}
void permute(const PermuteArgs& args, const Context& context) { kPermute(args, context); }

size_t workspace_size(const UnpermuteArgs& args, const Context& context) {
  return kUnpermute.workspace_size(args, context);
}
void unpermute(const UnpermuteArgs& args, const Context& context) { kUnpermute(args, context); }

}  // namespace moesaic
