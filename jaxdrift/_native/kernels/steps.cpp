// Every rule's steps and every stage for a CPU, in the precision REAL. The two precisions compile side by side.
#include "../chain.h"
#include "../rules/choice_stencil.h"
#include "../rules/stages.h"
#include "rules.h"

namespace jaxdrift {

template <>
const std::vector<CompiledRule<REAL>>& compiled_rules() {
  static const auto rules = [] {
    std::vector<CompiledRule<REAL>> all;
    each_rule([&](auto rule) { all.push_back(Compiled<decltype(rule), REAL>::rule()); });
    all.push_back(Compiled<Euler<LineChoice>, REAL>::rule());
    return all;
  }();
  return rules;
}

template <>
const std::vector<CompiledStage<REAL>>& compiled_stages() {
  auto of = [](auto... stages) { return std::vector{Stage<decltype(stages), REAL>::compiled()...}; };
  static const auto stages = [&] {
    auto all = of(Payments{}, Obstacle{}, MovingObstacle{}, VaryingRound<1>{}, VaryingRound<2>{}, Euler<Varying<1>>{},
                  Euler<Varying<2>>{}, VaryingChoice{}, Edges<1>{}, Edges<2>{});
    all.insert(all.end(), {Widest<REAL, false>::compiled(), Widest<REAL, true>::compiled()});
    return all;
  }();
  return stages;
}

}  // namespace jaxdrift
