// A rule's steps on a CPU, behind pointers. The time loop is then compiled once, and not once for each rule.
#pragma once

#include <string>
#include <vector>

#include "step.h"
#include "team.h"

namespace jaxdrift {

// The last argument of each is the number of fields, which a rule may leave open.
template <class T>
struct CompiledRule {
  std::string name, field_names;
  int least_fields;
  Footprint footprint;
  void (*value)(const T*, const Window<T>&, const Window<T>&, int);
  void (*tangent)(const T*, const T*, const Window<T>&, const Window<T>&, const Window<T>&, const Window<T>&, int);
  T* (*adjoint)(const T*, const Window<T>&, const Window<T>&, const Window<T>&, T*, size_t, Lanes<T>*, int);
  void (*interleaved)(const Lanes<T>*, const Lanes<T>*, Lanes<T>*, int);
};

// Every rule that the library holds.
template <class T>
const std::vector<CompiledRule<T>>& compiled_rules();

template <class Rule, class T>
struct Compiled {
  using Steps = Step<Rule, T>;

  __attribute__((flatten)) static void value(const T* coefficients, const Window<T>& from, const Window<T>& to, int) {
    Steps::value(OneThread{}, coefficients, from, to);
  }

  __attribute__((flatten)) static void tangent(const T* coefficients, const T* d_coefficients, const Window<T>& from,
                                               const Window<T>& d_from, const Window<T>& to, const Window<T>& d_to,
                                               int) {
    Steps::tangent(OneThread{}, coefficients, d_coefficients, from, d_from, to, d_to);
  }

  __attribute__((flatten)) static T* adjoint(const T* coefficients, const Window<T>& from, const Window<T>& mass,
                                             const Window<T>& earlier, T* flows, size_t apart, Lanes<T>* sums, int) {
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

// A `CompiledRule` that is called like a `Step`.
template <class T>
struct CompiledSteps {
  const CompiledRule<T>& rule;
  int fields;

  Footprint footprint() const { return rule.footprint; }
  std::vector<Lanes<T>> zero_sums() const { return std::vector<Lanes<T>>(fields); }

  void value(OneThread, const T* coefficients, const Window<T>& from, const Window<T>& to) const {
    rule.value(coefficients, from, to, fields);
  }

  void tangent(OneThread, const T* coefficients, const T* d_coefficients, const Window<T>& from,
               const Window<T>& d_from, const Window<T>& to, const Window<T>& d_to) const {
    rule.tangent(coefficients, d_coefficients, from, d_from, to, d_to, fields);
  }

  Window<T> adjoint(OneThread, const T* coefficients, const Window<T>& from, const Window<T>& mass,
                    const Window<T>& earlier, T* flows, size_t apart, Lanes<T>* sums) const {
    return {rule.adjoint(coefficients, from, mass, earlier, flows, apart, sums, fields), earlier.pitch, earlier.box};
  }
};

}  // namespace jaxdrift
