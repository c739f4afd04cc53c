#include "core/dispatch.h"

#include "ops/operator.h"
#include "ops/options.h"

namespace moesaic {
namespace {

Placement check_placement(const Checker& check, const Tensor& placement) {
  return {check.input("placement", placement, DType::kInt32, {{"E"}, {"rank and index", 2}})};
}

int32_t check_capacity(const Checker& check, int64_t capacity, int64_t tokens) {
  if (capacity > 0 && tokens > capacity) check.fail(tokens, " tokens are more than the capacity of ", capacity, ".");
  return check.in_range("capacity", capacity, 0);
}

void run_layout(const Call& call, const DispatchLayoutArgs& args) {
  const Checker& check = call.check;
  Address address;
  address.ids = check.input("ids", args.ids, kIndices, {{"T"}, {"k"}});
  const int64_t tokens = address.ids.rows;
  const int64_t top_k = address.ids.columns;
  count_slots(check, address.ids);
  address.placement = check_placement(check, args.placement);
  address.ranks = check.in_range("ranks", args.ranks, 1);
  address.capacity = check_capacity(check, args.capacity, tokens);
  check.in_range("ranks * capacity", args.ranks * args.capacity, 0);
  const Matrix row_map = check.dense_output("row_map", args.row_map, DType::kInt32, {{"T", tokens}, {"k", top_k}});
  if (address.capacity > 0) {
    address.out = row_map.row<int32_t>(0);
    call.backend.address(call.run, address);
    return;
  }

  // Ranks are sorted just as experts are.
  const Matrix ranks = call.run.take(DType::kInt32, tokens, top_k);
  address.out = ranks.row<int32_t>(0);
  Sort sort = sort_in_workspace(check, call.run, ranks, check_id_options(check, {}, address.ranks));
  sort.row_map = row_map.row<int32_t>(0);
  sort.counts = check.dense_output("counts", args.counts, DType::kInt32, {{"ranks", args.ranks}}).row<int32_t>(0);
  call.backend.address(call.run, address);
  call.backend.sort(call.run, sort);
}

void run_pack(const Call& call, const PackRowsArgs& args) {
  const Checker& check = call.check;
  Pack pack;
  pack.x = check.input("x", args.x, DTypes::any(), {{"T"}, {"H"}});
  const Axis tokens{"T", pack.x.rows};
  pack.scales = check.optional("scales", args.scales, DTypes::any(), {tokens, {"C"}});
  pack.row_map = check.input("row_map", args.row_map, kIndices, {tokens, {"k"}});
  const Axis top_k{"k", pack.row_map.columns};
  pack.weights = check.optional("weights", args.weights, kFloats, {tokens, top_k});
  if (args.ids || args.weights) {
    pack.ids = check.input("ids", args.ids, kIndices, {tokens, top_k});
    pack.placement = check_placement(check, args.placement);
  }
  pack.capacity = check_capacity(check, args.capacity, tokens.size);

  int64_t bytes = 0;
  const auto append = [&](int64_t part_bytes) {
    bytes = check.in_range("the size of a row in bytes", bytes + round_up(part_bytes, kPackAlignment), 0);
    return static_cast<int32_t>(bytes / 4);
  };
  pack.scales_at = append(pack.x.columns * element_size(pack.x.dtype));
  pack.ids_at = append(pack.scales.columns * element_size(pack.scales.dtype));
  pack.weights_at = append(pack.ids.columns * 4);
  append(pack.weights.columns * 4);

  const Matrix out = check.dense_output("out", args.out, DType::kUInt8, {{"rows"}, {"bytes"}});
  if (out.columns < bytes || (reinterpret_cast<int64_t>(out.data) | out.columns) % kPackAlignment != 0) {
    check.fail("out has rows of ", out.columns, " bytes, expected at least ", bytes, ", each aligned to ",
               kPackAlignment, ".");
  }
  pack.out = dense(out.data, DType::kInt32, out.rows, out.columns / 4);
  call.backend.pack(call.run, pack);
}

constexpr Operator<DispatchLayoutArgs> kLayout{
    "dispatch_layout", [](const DispatchLayoutArgs& args) { return args.ids.device; }, run_layout};
constexpr Operator<PackRowsArgs> kPack{"pack_rows", [](const PackRowsArgs& args) { return args.x.device; }, run_pack};

}  // namespace

size_t workspace_size(const DispatchLayoutArgs& args, const Context& context) {
  return kLayout.workspace_size(args, context);
}
void dispatch_layout(const DispatchLayoutArgs& args, const Context& context) { kLayout(args, context); }

size_t workspace_size(const PackRowsArgs& args, const Context& context) { return kPack.workspace_size(args, context); }
void pack_rows(const PackRowsArgs& args, const Context& context) { kPack(args, context); }

}  // namespace moesaic
