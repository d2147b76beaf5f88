// A compiled rule and the stages that follow it, called like a `Step`. `Chain` in stages.py describes it.
#pragma once

#include <algorithm>
#include <optional>
#include <sstream>
#include <vector>

#include "compiled_steps.h"
#include "stage.h"

namespace jaxdrift {

// Every stage that the library holds.
template <class T>
const std::vector<CompiledStage<T>>& compiled_stages();

template <class Named>
const Named* find_named(const std::vector<Named>& all, std::string_view name) {
  const auto found = std::find_if(all.begin(), all.end(), [&](const Named& each) { return each.name == name; });
  return found == all.end() ? nullptr : &*found;
}

// A period's coefficients are the rule's `own`, then where the tables lie, and then each stage's.
template <class T>
struct Chain {
  struct Link {
    const CompiledStage<T>* stage;
    ptrdiff_t first, count;
  };

  const CompiledRule<T>* rule;
  int own, pages = 1;
  Cell table{};
  std::vector<Link> links;
  Footprint footprint;

  // From "rule", or "rule+pages rows columns+count stage+…". Nothing, unless that fits the library.
  static std::optional<Chain> read(std::string_view text) {
    std::istringstream parts{std::string(text)};
    std::string name;
    std::getline(parts, name, '+');
    Chain chain{find_named(compiled_rules<T>(), name), 0, 1, {}, {}, {}};
    if (!chain.rule) return {};
    chain.own = chain.rule->fields, chain.footprint = chain.rule->footprint;
    if (!(parts >> chain.pages >> chain.table.row >> chain.table.column).ignore()) return chain;
    for (ptrdiff_t count, first = chain.own + chain.placement(); std::getline((parts >> count).ignore(), name, '+');) {
      const CompiledStage<T>* stage = find_named(compiled_stages<T>(), name);
      if (!stage || (stage->tables > 0 && count != stage->scalars + stage->tables * chain.table_size())) return {};
      chain.links.push_back({stage, first, count});
      chain.footprint.before = greater(chain.footprint.before, stage->footprint.before);
      chain.footprint.after = greater(chain.footprint.after, stage->footprint.after);
      first += count;
    }
    chain.footprint.flows += 2 + int(chain.links.size());
    return chain;
  }

  ptrdiff_t table_size() const { return ptrdiff_t(pages) * table.row * table.column; }
  int placement() const { return 2 * (1 + pages); }

  // The last table is followed by room for a whole vector.
  bool fits(Cell shape, int fields) const {
    if (links.empty()) return fields == own;
    const bool has_tables = std::any_of(links.begin(), links.end(), [](Link link) { return link.stage->tables != 0; });
    return fields >= links.back().first + links.back().count + kLanes<T> && pages > 0 &&
           (!has_tables || (table.row >= shape.row && table.column >= shape.column));
  }

  // Round t reads page t % pages, whose corner moves on by the same cells in each cycle. `number(k)` is a coefficient.
  template <class Read>
  ptrdiff_t first_entry(Read number, int round, Box box) const {
    const int page = round % pages, cycles = round / pages;
    auto from_corner = [&](int axis, Range range, int size) {
      const double corner = number(own + 2 + 2 * page + axis) + double(cycles) * number(own + axis);
      return ptrdiff_t(clamp<double>(range.first - corner, 0, size - range.size));
    };
    return (ptrdiff_t(page) * table.row + from_corner(0, box.rows, table.row)) * table.column +
           from_corner(1, box.columns, table.column);
  }

  template <class Number>
  Fields<Number> fields(Link link, const Number* coefficients, ptrdiff_t first_entry, int round) const {
    return {coefficients + link.first, link.count, first_entry, table.column, table_size(), round};
  }
};

// `round` counts from the start of the game. The stages add their gradients to the period's, in `gradients`.
template <class T>
struct CompiledSteps {
  const Chain<T>& chain;
  int round = 0;
  T* gradients = nullptr;

  Footprint footprint() const { return chain.footprint; }
  std::vector<Lanes<T>> zero_sums() const { return std::vector<Lanes<T>>(chain.own); }
  CompiledSteps in_round(int number, T* of_period = nullptr) const { return {chain, number, of_period}; }

  void value(OneThread, const T* coefficients, const Window<T>& from, const Window<T>& to) const {
    if (chain.links.empty()) return chain.rule->value(coefficients, from, to);
    // The passes go over a strip at a time, while it is in the first cache.
    const ptrdiff_t first = first_entry(coefficients, to.box);
    const int rows = to.box.rows.size, columns = to.box.columns.size;
    const int height = kMostRowsAtOnce<T> * greater(1, kStrip / kMostRowsAtOnce<T> / greater(columns, 1));
    const int width = rows > 1 ? columns : kStrip;
    for (int row = 0; row < rows; row += height) {
      for (int column = 0; column < columns; column += width) {
        const Window<T> strip = to.on({{to.box.rows.first + row, smaller(height, rows - row)},
                                       {to.box.columns.first + column, smaller(width, columns - column)}});
        chain.rule->value(coefficients, from, strip);
        for (const auto& link : chain.links) {
          const Fields<T> fields =
              chain.fields(link, coefficients, first + ptrdiff_t(row) * chain.table.column + column, round);
          link.stage->value(fields, from.on(strip.box), strip, strip);
        }
        if (column + width >= columns) clear_beyond(strip);
      }
    }
  }

  void tangent(OneThread, const T* coefficients, const T* d_coefficients, const Window<T>& from,
               const Window<T>& d_from, const Window<T>& to, const Window<T>& d_to) const {
    chain.rule->tangent(coefficients, d_coefficients, from, d_from, to, d_to);
    if (chain.links.empty()) return;
    const ptrdiff_t first = first_entry(coefficients, to.box);
    for (const auto& link : chain.links) {
      link.stage->tangent(chain.fields(link, coefficients, first, round), d_coefficients + link.first, from.on(to.box),
                          d_from.on(to.box), to, d_to);
    }
    clear_beyond(to), clear_beyond(d_to);
  }

  Window<T> adjoint(OneThread, const T* coefficients, const Window<T>& from, const Window<T>& mass,
                    const Window<T>& earlier, T* flows, size_t apart, Lanes<T>* sums) const {
    auto of_rule = [&](const Window<T>& passed) {
      return Window<T>{chain.rule->adjoint(coefficients, from, passed, earlier, flows, apart, sums), earlier.pitch,
                       earlier.box};
    };
    if (chain.links.empty()) return of_rule(mass);
    auto scratch = [&](int k) {
      return Window<T>{flows + (chain.rule->footprint.flows + k) * apart, mass.pitch, mass.box};
    };
    const Window<T> taps = from.on(mass.box), to_taps = scratch(0), passed = scratch(1);
    const ptrdiff_t first = first_entry(coefficients, mass.box);
    auto fields = [&](int k) { return chain.fields(chain.links[k], coefficients, first, round); };

    const int stages = int(chain.links.size());
    int replayed = stages;
    while (replayed > 0 && !chain.links[replayed - 1].stage->reads_before) --replayed;
    if (replayed > 0) chain.rule->value(coefficients, from, scratch(2));
    for (int k = 0; k + 1 < replayed; ++k) chain.links[k].stage->value(fields(k), taps, scratch(2 + k), scratch(3 + k));

    const Footprint reach = footprint();
    const int above = reach.dimension == 2 ? reach.before : 0, below = reach.dimension == 2 ? reach.after : 0;
    const int columns = reach.before + mass.box.columns.size + reach.after;
    for (int row = -above; row < mass.box.rows.size + below; ++row) {
      OneThread{}.clear(&to_taps(row, -reach.before), columns + kLanes<T>);
    }
    for (int k = stages; k-- > 0;) {
      chain.links[k].stage->adjoint(fields(k), gradients + chain.links[k].first, taps, scratch(2 + k),
                                    k + 1 < stages ? passed : mass, passed, to_taps);
    }
    const Window<T> result = of_rule(passed), sum = result.on(mass.box);
    OneThread{}.each(above + mass.box.rows.size + below, columns, kLanes<T>, [&](int row, int column) {
      add_to(&sum(row - above, column - reach.before), load(&to_taps(row - above, column - reach.before)));
    });
    return result;
  }

  bool can_interleave() const {
    auto can = [](const auto& link) { return link.stage->interleaved != nullptr; };
    return chain.rule->interleaved && std::all_of(chain.links.begin(), chain.links.end(), can);
  }

  // `from` is at the first cell of the range.
  void interleaved(const Lanes<T>* coefficients, const Lanes<T>* from, Lanes<T>* to, Range range) const {
    chain.rule->interleaved(coefficients, from - chain.rule->footprint.before, to, range.size);
    if (chain.links.empty()) return;
    const ptrdiff_t first = chain.first_entry([&](int k) { return coefficients[k][0]; }, round, {{0, 1}, range});
    for (const auto& link : chain.links) {
      link.stage->interleaved(chain.fields(link, coefficients, first, round), from, to, range.size);
    }
  }

 private:
  static constexpr int kStrip = 8192 / sizeof(T);

  ptrdiff_t first_entry(const T* coefficients, Box box) const {
    return chain.first_entry([&](int k) { return coefficients[k]; }, round, box);
  }
};

}  // namespace jaxdrift
