// Reading XLA's custom call, and choosing the loop that it names.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "../_lattice/rounds.h"
#include "../_pde/stencil.h"
#include "march.h"
#include "xla/ffi/api/ffi.h"

namespace jaxdrift {

namespace ffi = xla::ffi;

template <class Loop>
struct Tag {
  using type = Loop;
};

struct Settings {
  std::string_view rule;
  int32_t mode, stage_length, loops;
};

struct Call {
  ffi::RemainingArgs arguments;
  ffi::RemainingRets results;
  Settings settings;

  ffi::AnyBuffer argument(size_t number) const { return *arguments.get<ffi::AnyBuffer>(number); }
  ffi::AnyBuffer result(size_t number) const { return **results.get<ffi::AnyBuffer>(number); }

  // Calls launch(Tag<March<...>>, batch), unless there is no such rule.
  template <class Launch>
  ffi::Error dispatch(Launch launch) const {
    return argument(4).element_type() == ffi::F64 ? with_precision<double>(launch) : with_precision<float>(launch);
  }

 private:
  template <class T, class Launch>
  ffi::Error with_precision(Launch launch) const {
    const std::string_view rule = settings.rule;
    if (rule == "line round") return with_rule<LineRound, T>(launch);
    if (rule == "plane round 1") return with_rule<PlaneRound<Norm::kOne>, T>(launch);
    if (rule == "plane round 2") return with_rule<PlaneRound<Norm::kTwo>, T>(launch);
    if (rule == "plane round inf") return with_rule<PlaneRound<Norm::kInfinity>, T>(launch);
    if (rule == "line stencil") return with_rule<LineStencil<false>, T>(launch);
    if (rule == "plane stencil 1") return with_rule<PlaneStencil<Norm::kOne, false>, T>(launch);
    if (rule == "plane stencil 2") return with_rule<PlaneStencil<Norm::kTwo, false>, T>(launch);
    if (rule == "plane stencil inf") return with_rule<PlaneStencil<Norm::kInfinity, false>, T>(launch);
    if (rule == "softened line stencil") return with_rule<LineStencil<true>, T>(launch);
    if (rule == "softened plane stencil 1") return with_rule<PlaneStencil<Norm::kOne, true>, T>(launch);
    if (rule == "softened plane stencil 2") return with_rule<PlaneStencil<Norm::kTwo, true>, T>(launch);
    if (rule == "softened plane stencil inf") return with_rule<PlaneStencil<Norm::kInfinity, true>, T>(launch);
    return ffi::Error::InvalidArgument("jaxdrift has no kernel for the " + std::string(rule) + "; install it again");
  }

  template <class Rule, class T, class Launch>
  ffi::Error with_rule(Launch launch) const {
    if (argument(5).dimensions().back() != Rule::kCoefficients) {
      return ffi::Error::InvalidArgument("jaxdrift's kernels were built from other sources; install it again");
    }
    const Batch<T> batch = read<T>(Rule::kDimension);
    const Mode mode = Mode(settings.mode);
    if (batch.games == 0) return ffi::Error::Success();
    if (mode == Mode::kValue) return launch(Tag<March<Rule, T, Mode::kValue>>{}, batch);
    if (mode == Mode::kTangent) return launch(Tag<March<Rule, T, Mode::kTangent>>{}, batch);
    return launch(Tag<March<Rule, T, Mode::kAdjoint>>{}, batch);
  }

  template <class T>
  Batch<T> read(int dimension) const {
    auto from_end = [](ffi::AnyBuffer buffer, int axis) {
      return int(buffer.dimensions()[buffer.dimensions().size() - axis]);
    };
    auto whole = [](ffi::AnyBuffer buffer) { return static_cast<const int32_t*>(buffer.untyped_data()); };
    auto real = [](ffi::AnyBuffer buffer) { return static_cast<T*>(buffer.untyped_data()); };
    const Mode mode = Mode(settings.mode);
    Batch<T> batch{};
    batch.stage_length = settings.stage_length, batch.loops = settings.loops;
    batch.periods = from_end(argument(0), 1), batch.slots = from_end(argument(1), 1);
    batch.games = argument(0).element_count() / batch.periods;
    batch.shape = {dimension == 1 ? 1 : from_end(argument(4), 2), from_end(argument(4), 1)};
    batch.ends = whole(argument(0)), batch.keep = whole(argument(1)), batch.corners = whole(argument(2));
    batch.cones = real(argument(3)), batch.initial = real(argument(4)), batch.coefficients = real(argument(5));
    if (mode == Mode::kTangent) {
      batch.d_initial = real(argument(6)), batch.d_coefficients = real(argument(7)),
      batch.d_snapshots = real(result(0));
      return batch;
    }
    const ffi::AnyBuffer checkpoints = mode == Mode::kValue ? result(1) : argument(6);
    batch.checkpoints = real(checkpoints), batch.stages = from_end(checkpoints, dimension + 1);
    if (mode == Mode::kValue) {
      batch.snapshots = real(result(0));
    } else {
      batch.d_snapshots = real(argument(7)), batch.d_initial = real(result(0)), batch.d_coefficients = real(result(1));
    }
    return batch;
  }
};

inline ffi::Error out_of_memory(size_t bytes) {
  return {ffi::ErrorCode::kResourceExhausted,
          "jaxdrift's kernel could not allocate " + std::to_string(bytes) + " bytes"};
}

}  // namespace jaxdrift

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jaxdrift::Settings, StructMember<std::string_view>("rule"),
                                      StructMember<int32_t>("mode"), StructMember<int32_t>("stage_length"),
                                      StructMember<int32_t>("loops"));

// Exports `handler(context..., arguments, results, settings)` as the symbol `jaxdrift_march`. The arguments bind the
// context.
#define JAXDRIFT_EXPORT(handler, ...)                                                                  \
  extern "C" __attribute__((visibility("default"))) XLA_FFI_Error* jaxdrift_march(XLA_FFI_CallFrame*); \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(                                                                       \
      jaxdrift_march, handler,                                                                         \
      xla::ffi::Ffi::Bind() __VA_ARGS__.RemainingArgs().RemainingRets().Attrs<jaxdrift::Settings>())
