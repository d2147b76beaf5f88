// A rule's steps on a CPU, behind pointers. The time loop is then compiled once, and not once for each rule.
#pragma once

#include <string>
#include <vector>

#include "step.h"
#include "team.h"

namespace jaxdrift {

template <class T>
struct CompiledRule {
  std::string name, field_names;
  int fields;
  Footprint footprint;
  void (*value)(const T*, const Window<T>&, const Window<T>&);
  void (*tangent)(const T*, const T*, const Window<T>&, const Window<T>&, const Window<T>&, const Window<T>&);
  T* (*adjoint)(const T*, const Window<T>&, const Window<T>&, const Window<T>&, T*, size_t, Lanes<T>*);
  void (*interleaved)(const Lanes<T>*, const Lanes<T>*, Lanes<T>*, int);
};

// Every rule that the library holds.
template <class T>
const std::vector<CompiledRule<T>>& compiled_rules();

template <class Rule, class T>
struct Compiled {
  using Steps = Step<Rule, T>;

  __attribute__((flatten)) static void value(const T* coefficients, const Window<T>& from, const Window<T>& to) {
    Steps::value(OneThread{}, coefficients, from, to);
  }

  __attribute__((flatten)) static void tangent(const T* coefficients, const T* d_coefficients, const Window<T>& from,
                                               const Window<T>& d_from, const Window<T>& to, const Window<T>& d_to) {
    Steps::tangent(OneThread{}, coefficients, d_coefficients, from, d_from, to, d_to);
  }

  __attribute__((flatten)) static T* adjoint(const T* coefficients, const Window<T>& from, const Window<T>& mass,
                                             const Window<T>& earlier, T* flows, size_t apart, Lanes<T>* sums) {
    return Steps::adjoint(OneThread{}, coefficients, from, mass, earlier, flows, apart, sums).cells;
  }

  __attribute__((flatten)) static void interleaved(const Lanes<T>* coefficients, const Lanes<T>* from, Lanes<T>* to,
                                                   int count) {
    Steps::interleaved(coefficients, from, to, count);
  }

  static CompiledRule<T> rule() {
    CompiledRule<T> rule{Rule::name(), Rule::fields(), Rule::kFields, Steps::footprint(), value, tangent, adjoint, {}};
    if constexpr (Rule::kDimension == 1) rule.interleaved = interleaved;
    return rule;
  }
};

}  // namespace jaxdrift
