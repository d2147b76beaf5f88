// Reading XLA's custom call. `_by_kernel` in primitive.py makes it.
#pragma once

#include <string>
#include <string_view>

#include "loop.h"
#include "xla/ffi/api/ffi.h"

namespace jaxdrift {

namespace ffi = xla::ffi;

struct Settings {
  std::string_view rule;
  int32_t mode, stage_length, levels;
  // Those of `Launch` in library.py, which only thread blocks read.
  int32_t threads, most_blocks, may_use_chip;
};

class Call {
  enum Argument { kEnds, kKeep, kCorners, kCones, kInitial, kCoefficients, kOfMode };

 public:
  Call(ffi::RemainingArgs arguments, ffi::RemainingRets results, Settings settings)
      : arguments_(arguments), results_(results), settings_(settings) {}

  std::string_view rule() const { return settings_.rule; }
  Mode mode() const { return Mode(settings_.mode); }
  bool is_double() const { return argument(kInitial).element_type() == ffi::F64; }

  template <class T>
  Batch<T> batch(int dimension) const {
    auto from_end = [](ffi::AnyBuffer buffer, int axis) {
      return int(buffer.dimensions()[buffer.dimensions().size() - axis]);
    };
    auto whole = [](ffi::AnyBuffer buffer) { return static_cast<const int32_t*>(buffer.untyped_data()); };
    auto real = [](ffi::AnyBuffer buffer) { return static_cast<T*>(buffer.untyped_data()); };
    Batch<T> batch{};
    batch.stage_length = settings_.stage_length, batch.levels = settings_.levels;
    batch.periods = from_end(argument(kEnds), 1), batch.slots = from_end(argument(kKeep), 1);
    batch.loops = argument(kEnds).element_count() / batch.periods, batch.fields = from_end(argument(kCoefficients), 1);
    batch.shape = {dimension == 1 ? 1 : from_end(argument(kInitial), 2), from_end(argument(kInitial), 1)};
    batch.ends = whole(argument(kEnds)), batch.keep = whole(argument(kKeep)), batch.corners = whole(argument(kCorners));
    batch.cones = real(argument(kCones)), batch.initial = real(argument(kInitial));
    batch.coefficients = real(argument(kCoefficients));
    if (mode() == Mode::kTangent) {
      batch.d_initial = real(argument(kOfMode)), batch.d_coefficients = real(argument(kOfMode + 1));
      batch.d_snapshots = real(result(0));
      return batch;
    }
    const ffi::AnyBuffer checkpoints = mode() == Mode::kValue ? result(1) : argument(kOfMode);
    batch.checkpoints = real(checkpoints), batch.stages = from_end(checkpoints, dimension + 1);
    if (mode() == Mode::kValue) {
      batch.snapshots = real(result(0));
    } else {
      batch.d_snapshots = real(argument(kOfMode + 1));
      batch.d_initial = real(result(0)), batch.d_coefficients = real(result(1));
    }
    return batch;
  }

 private:
  ffi::AnyBuffer argument(size_t number) const { return *arguments_.get<ffi::AnyBuffer>(number); }
  ffi::AnyBuffer result(size_t number) const { return **results_.get<ffi::AnyBuffer>(number); }

  ffi::RemainingArgs arguments_;
  ffi::RemainingRets results_;
  Settings settings_;
};

// Calls f(mode), with the mode as a compile-time constant.
template <class F>
auto with_mode(Mode mode, F f) {
  if (mode == Mode::kValue) return f(std::integral_constant<Mode, Mode::kValue>{});
  if (mode == Mode::kTangent) return f(std::integral_constant<Mode, Mode::kTangent>{});
  return f(std::integral_constant<Mode, Mode::kAdjoint>{});
}

inline ffi::Error out_of_date() {
  return ffi::Error::InvalidArgument("jaxdrift's kernels were built from other sources; install it again");
}

inline ffi::Error out_of_memory(size_t bytes) {
  return {ffi::ErrorCode::kResourceExhausted,
          "jaxdrift's kernel could not allocate " + std::to_string(bytes) + " bytes"};
}

}  // namespace jaxdrift

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jaxdrift::Settings, StructMember<std::string_view>("rule"),
                                      StructMember<int32_t>("mode"), StructMember<int32_t>("stage_length"),
                                      StructMember<int32_t>("levels"), StructMember<int32_t>("threads"),
                                      StructMember<int32_t>("most_blocks"), StructMember<int32_t>("may_use_chip"));

#define JAXDRIFT_PUBLIC extern "C" __attribute__((visibility("default")))

// Exports `handler(context..., arguments, results, settings)` as the symbol `jaxdrift_march`. The arguments bind the
// context.
#define JAXDRIFT_EXPORT(handler, ...)                                \
  JAXDRIFT_PUBLIC XLA_FFI_Error* jaxdrift_march(XLA_FFI_CallFrame*); \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(                                     \
      jaxdrift_march, handler,                                       \
      xla::ffi::Ffi::Bind() __VA_ARGS__.RemainingArgs().RemainingRets().Attrs<jaxdrift::Settings>())
