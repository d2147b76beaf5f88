// Choosing the kernel that a call names, for CUDA and for the CPU threads that stand in for it.
#pragma once

#include <map>

#include "../blocks.h"
#include "../call.h"
#include "rules.h"

namespace jaxdrift {

// nvcc takes minutes over all the kernels, so cuda.py builds a library for one rule in one precision.
#ifdef ONLY_RULE
template <class Rule, class T>
constexpr bool kIsBuilt = std::is_same_v<Rule, ONLY_RULE> && std::is_same_v<T, ONLY_REAL>;
#else
template <class Rule, class T>
constexpr bool kIsBuilt = true;
#endif

// Calls launch(rule, mode, batch), whose first two arguments are compile-time constants.
template <class Launcher>
ffi::Error dispatch(const Call& call, Launcher launch) {
  ffi::Error outcome = out_of_date();
  each_rule([&](auto rule) {
    using Rule = decltype(rule);
    auto in_precision = [&](auto zero) {
      if constexpr (kIsBuilt<Rule, decltype(zero)>) {
        const auto batch = call.batch<decltype(zero)>(Rule::kDimension);
        if (batch.fields != Rule::kFields) return out_of_date();
        if (batch.loops == 0) return ffi::Error::Success();
        return with_mode(call.mode(), [&](auto mode) { return launch(rule, mode, batch); });
      } else {
        return out_of_date();
      }
    };
    if (Rule::name() == call.rule()) outcome = call.is_double() ? in_precision(0.0) : in_precision(0.0f);
  });
  return outcome;
}

// For a device that runs this many blocks at once, each with this much shared memory.
template <class T>
Launch plan_launch(const Settings& settings, const Batch<T>& batch, Footprint footprint, int64_t resident_blocks,
                   size_t shared_bytes) {
  const ScratchSize scratch(batch, batch.shape, footprint, Mode(settings.mode));
  const int64_t blocks = smaller(batch.loops, smaller<int64_t>(resident_blocks, settings.most_blocks));
  return {int(blocks), scratch, settings.may_use_chip && scratch.working * sizeof(T) <= shared_bytes};
}

}  // namespace jaxdrift

// The names of a rule's fields in order, or null if this library lacks the rule.
JAXDRIFT_PUBLIC const char* jaxdrift_fields(const char* name) {
  static const auto fields = [] {
    std::map<std::string, std::string> all;
    jaxdrift::each_rule([&](auto rule) { all[rule.name()] = rule.fields(); });
    return all;
  }();
  return fields.count(name) ? fields.at(name).c_str() : nullptr;
}
