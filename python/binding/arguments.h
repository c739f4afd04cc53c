// Reads an operator's Python arguments, in the order of its schema in moesaic/_ops.py.
#pragma once

#include <optional>
#include <string>

#include "moesaic/moesaic.h"
#include "torch.h"

namespace moesaic::binding {

// Indexed by Activation::Function.
inline constexpr std::array<std::string_view, 5> kFunctionNames = {"swish", "gelu", "gelu_tanh", "relu2", "situ"};

// Each read() takes the next argument, or the next few for a struct. None stands for no tensor.
class Arguments {
 public:
  Arguments(const char* op, const nb::tuple& values) : op_(op), values_(values) {}

  // That of the first tensor read.
  [[nodiscard]] Device device() const { return device_.value_or(Device{}); }

  void read(const char* name, Tensor& value) { read_tensor(name, value, false); }
  // A tensor that is only moved, so that any dtype may pass for an integer of its size.
  void read_opaque(const char* name, Tensor& value) { read_tensor(name, value, true); }
  void read(const char* name, bool& value) { read_scalar(name, value, "True or False"); }
  void read(const char* name, std::int64_t& value) { read_scalar(name, value, "an integer of 64 bits"); }
  void read(const char* name, float& value) { read_scalar(name, value, "a number"); }
  void read(const char* name, Weights& value);
  void read(Activation& value);
  void read(IdOptions& value);
  void read(Experts& value);
  void read(RouteOptions& value);

  // Passes over arguments that only Python uses.
  void skip(std::size_t count) { position_ += count; }

 private:
  nb::handle next() { return values_[position_++]; }
  // None leaves the default in `value`.
  void read_optional(const char* name, std::int64_t& value);
  void read_tensor(const char* name, Tensor& value, bool opaque);

  template <class Value>
  void read_scalar(const char* name, Value& value, const char* expected) {
    const nb::handle given = next();
    if (!nb::try_cast(given, value)) refuse_type(name, given, expected);
  }

  template <std::size_t kCount>
  std::size_t find_name(const char* name, nb::handle given, const std::array<std::string_view, kCount>& names) const;

  [[noreturn]] void refuse_type(const char* name, nb::handle given, const char* expected) const;
  [[noreturn]] void refuse(const char* name, const std::string& problem) const;

  const char* op_;
  const nb::tuple& values_;
  std::size_t position_ = 0;
  std::optional<Device> device_;
};

}  // namespace moesaic::binding
