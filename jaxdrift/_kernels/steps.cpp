// Every rule's steps for a CPU, in the precision REAL. The two precisions compile side by side.
#include "../_pde/choice_stencil.h"
#include "rules.h"

namespace jaxdrift {

template <>
const std::vector<CompiledRule<REAL>>& compiled_rules() {
  static const auto rules = [] {
    std::vector<CompiledRule<REAL>> all;
    each_rule([&](auto rule) { all.push_back(Compiled<decltype(rule), REAL>::rule()); });
    all.push_back(Compiled<Euler<LineChoice>, REAL>::rule());
    each_norm([&](auto norm) { all.push_back(PlaneChoice<norm, REAL>::rule()); });
    return all;
  }();
  return rules;
}

}  // namespace jaxdrift
