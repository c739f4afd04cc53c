#include "arguments.h"

#include <nanobind/stl/array.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <stdexcept>

namespace moesaic::binding {
namespace {

// Each is indexed by its enum.
constexpr std::array<std::string_view, 4> kScoreNames = {"softmax", "sigmoid", "sqrt_softplus", "sparsemixer"};
constexpr std::array<std::string_view, 5> kFormatNames = {"plain", "fp8", "int8", "fp4", "int4"};

DType integer_of(int bits) {
  switch (bits) {
    case 8: return DType::kInt8;
    case 16: return DType::kInt16;
    case 32: return DType::kInt32;
    case 64: return DType::kInt64;
    default: return DType::kNone;
  }
}

DType dtype_of(DLDataType type) {
  switch (type.code) {
    case kDLFloat: return type.bits == 16 ? DType::kFloat16 : type.bits == 32 ? DType::kFloat32 : DType::kFloat64;
    case kDLBfloat: return DType::kBFloat16;
    case kDLInt: return integer_of(type.bits);
    case kDLUInt: return type.bits == 8 ? DType::kUInt8 : DType::kNone;
    case kDLFloat4_e2m1fn: return DType::kUInt8;
    case kDLFloat8_e4m3fn: return DType::kFloat8E4M3;
    case kDLFloat8_e5m2: return DType::kFloat8E5M2;
    case kDLFloat8_e8m0fnu: return DType::kFloat8E8M0;
    default: return DType::kNone;
  }
}

std::string text_of(nb::handle object, const char* attribute) {
  const nb::object value = object.attr(attribute);
  return nb::str(nb::handle(value)).c_str();
}

}  // namespace

void Arguments::refuse_type(const char* name, nb::handle given, const char* expected) const {
  const std::string type = nb::inst_name(given).c_str();
  const std::string message =
      std::string("moesaic.") + op_ + ": " + name + " is of type " + type + ", expected " + expected + ".";
  throw nb::type_error(message.c_str());
}

void Arguments::refuse(const char* name, const std::string& problem) const {
  throw std::invalid_argument(std::string("moesaic.") + op_ + ": " + name + " " + problem + ".");
}

template <std::size_t kCount>
std::size_t Arguments::find_name(const char* name, nb::handle given,
                                 const std::array<std::string_view, kCount>& names) const {
  std::string_view text;
  if (!nb::try_cast(given, text)) refuse_type(name, given, "a name");
  const auto found = std::ranges::find(names, text);
  if (found != names.end()) return found - names.begin();
  std::string problem = "is '" + std::string(text) + "', expected one of:";
  for (const std::string_view known : names) problem.append(" ").append(known);
  refuse(name, problem);
}

void Arguments::read_optional(const char* name, std::int64_t& value) {
  const nb::handle given = next();
  if (!given.is_none() && !nb::try_cast(given, value)) refuse_type(name, given, "an integer of 64 bits or None");
}

void Arguments::read_tensor(const char* name, Tensor& value, bool opaque) {
  const nb::handle given = next();
  if (given.is_none()) return;
  if (!is_tensor(given)) refuse_type(name, given, "a torch.Tensor");

  DLTensor view;
  try {
    view = borrow(given);
  } catch (const nb::python_error&) {
    refuse(name, "has layout " + text_of(given, "layout") + ", dtype " + text_of(given, "dtype") + " and device " +
                     text_of(given, "device") + ", expected a strided tensor in CPU or CUDA memory");
  }
  if (view.device.device_type != kDLCPU && view.device.device_type != kDLCUDA) {
    refuse(name, "is on " + text_of(given, "device") + ", expected the CPU or a CUDA device");
  }
  if (view.ndim > Tensor::kMaxRank) refuse(name, "has " + std::to_string(view.ndim) + " axes, which is too many");
  if (view.data == nullptr && std::count(view.shape, view.shape + view.ndim, 0) == 0) refuse(name, "has no memory");

  value.data = static_cast<char*>(view.data) + view.byte_offset;
  value.dtype = dtype_of(view.dtype);
  if (!value && opaque) value.dtype = integer_of(view.dtype.bits * view.dtype.lanes);
  if (!value) refuse(name, "has dtype " + text_of(given, "dtype") + ", which is not supported");
  if (view.device.device_type == kDLCUDA) value.device = {DeviceType::kCuda, view.device.device_id};
  value.rank = view.ndim;
  std::copy_n(view.shape, view.ndim, value.shape.begin());
  std::copy_n(view.strides, view.ndim, value.strides.begin());
  if (!device_) device_ = value.device;
}

void Arguments::read(const char* name, Weights& value) {
  read(name, value.data);
  read("scales", value.scales);
  read("zeros", value.zeros);
  read("global_scales", value.global_scales);
  const nb::handle element = next();
  const nb::handle given_blocks = next();
  if (element.is_none()) return;

  value.format = static_cast<Format>(find_name("element", element, kFormatNames));
  std::array<std::int64_t, 6> blocks = {};
  if (!nb::try_cast(given_blocks, blocks)) refuse(name, "has block sizes or offsets that are not integers");
  value.parts = blocks[0];
  value.block_rows = blocks[1];
  value.block_columns = blocks[2];
  value.row_offset = blocks[3];
  value.column_offset = blocks[4];
  value.transposed = blocks[5] != 0;
}

void Arguments::read(Activation& value) {
  const nb::handle name = next();
  const nb::handle given_constants = next();
  if (given_constants.is_none()) {
    std::string_view text;
    if (!nb::try_cast(name, text)) refuse_type("activation", name, "a name or a moesaic.Activation");
    value = Activation::named(text);
    return;
  }
  std::array<float, 8> constants = {};
  if (!nb::try_cast(given_constants, constants)) refuse("activation", "has constants that are not numbers");
  const auto [gated, alpha, gate_beta, gate_limit, post_limit, up_limit, up_beta, up_offset] = constants;
  const auto function = static_cast<Activation::Function>(find_name("activation.function", name, kFunctionNames));
  value = {function, gated != 0, alpha, gate_beta, gate_limit, post_limit, up_limit, up_beta, up_offset};
}

void Arguments::read(IdOptions& value) {
  read_optional("num_experts", value.num_experts);
  read("first_expert", value.first_expert);
  read_optional("identity_from", value.identity_from);
}

void Arguments::read(Experts& value) {
  read("w1", value.w1);
  read("w2", value.w2);
  read("b1", value.b1);
  read("b2", value.b2);
  read(value.activation);
  read("interleaved", value.interleaved);
  read("weight_on_input", value.weight_on_input);
  read(value.id_options);
}

void Arguments::read(RouteOptions& value) {
  read("top_k", value.top_k);
  value.score = static_cast<Score>(find_name("score", next(), kScoreNames));
  read("renormalize", value.renormalize);
  read("bias", value.bias);
  read("groups", value.groups);
  read_optional("top_groups", value.top_groups);
  read("scale", value.scale);
  read_optional("group_top", value.group_top);
  read("eps", value.eps);
  read("expert_scale", value.expert_scale);
  read("ids", value.ids);
  read("jitter", value.jitter);
  read("shared", value.shared);
  read("shared_weights", value.shared_weights);
}

}  // namespace moesaic::binding
