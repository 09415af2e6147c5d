// Prints graphs as device code. Only fixed words and numbers reach the text: nothing that a user wrote does.
#include <algorithm>
#include <cmath>
#include <cstdio>

#include "expr/program.hpp"

namespace foveal::expr {

namespace {

const char* word(bool value) { return value ? "true" : "false"; }

const char* stored_type(Scalar type) {
  constexpr const char* kTypes[] = {"f16", "bf16",        "float", "double", "bool",
                                    "u8",  "signed char", "short", "int",    "i64"};
  return kTypes[static_cast<int>(type)];
}

const char* value_type(Type type, bool wide) {
  constexpr const char* kTypes[] = {"bool", "int", "float", "double"};
  return wide ? "i64" : kTypes[static_cast<int>(type)];
}
const char* value_type(const Node& node) { return value_type(node.type, node.wide); }

std::string value(int node) {
  constexpr const char* kInputNames[] = {"s", "b",        "h",         "i",
                                         "j", "upstream", "s_tangent", "upstream_tangent"};
  return node < kInputs ? kInputNames[node] : sentence("v", node);
}

std::string slot(int number, const char* field) { return sentence("a.slot[", number, "].", field); }
std::string size(const Captured& tensor, int axis) {
  return slot(tensor.axis_slot(axis), tensor.wide ? "integer" : "halves[0]");
}
std::string stride(const Captured& tensor, int axis) {
  return tensor.wide ? slot(tensor.axis_slot(axis) + 1, "integer")
                     : slot(tensor.axis_slot(axis), "halves[1]");
}

// `position(axis)` is the text of an element's position.
template <class Position>
std::string read(const Captured& tensor, Position position) {
  std::string offset = "0";
  for (int axis = 0; axis < tensor.axes; ++axis)
    offset += sentence(" + ", position(axis), " * ", stride(tensor, axis));
  return sentence("read_captured<", stored_type(tensor.type), ">(", slot(tensor.slot, "pointer"), ", ",
                  offset, ")");
}

class Printer {
 public:
  // Node `assumed`, if any, is taken to be true.
  explicit Printer(const Program& program, int assumed = -1) : program_(program), assumed_(assumed) {}

  // Statements that compute `roots`.
  std::string values(const std::vector<int>& roots) const {
    std::string text;
    const std::vector<bool> needed = program_.needed_by(roots);
    for (int n = kInputs; n < static_cast<int>(needed.size()); ++n) {
      const Node& node = program_.nodes[n];
      if (needed[n])
        text += sentence("    [[maybe_unused]] const ", value_type(node), " ", value(n), " = ",
                         n == assumed_ ? "true" : expression(node), ";\n");
    }
    return text;
  }

  std::string returning(int node, int tangent = -1) const {
    return sentence(values({node, tangent >= 0 ? tangent : node}), result(node, tangent));
  }

  // How many scores a kernel's loop takes in one turn. A long function, inlined for every score of a
  // fragment, would take minutes to compile.
  int unrolled(const std::vector<int>& roots, int if_short) const {
    constexpr int kShort = 128;
    constexpr int kLong = 640;
    const std::vector<bool> needed = program_.needed_by(roots);
    int length = 0;
    for (std::size_t n = kInputs; n < needed.size(); ++n) {
      const Node& node = program_.nodes[n];
      if (needed[n] && node.varies() != Varies::kNever) length += cost_of(node);
    }
    return length <= kShort ? if_short : length <= kLong ? 4 : 1;
  }

  std::string unrolling(const char* name, const std::vector<int>& roots) const {
    const int count = unrolled(roots, 0);
    return count == 0 ? "" : sentence("  static constexpr int ", name, " = ", count, ";\n");
  }

  std::string gradient() const {
    std::string text = values(program_.gradient_roots());
    int held = 0;
    for (const GradientTerm& term : program_.terms) {
      const Node& load = program_.nodes[term.load];
      const Captured& tensor = program_.tensors[load.integer];
      std::string index = "0";
      for (int axis = 0; axis < tensor.axes; ++axis) {
        index = sentence("(", index, " * ", size(tensor, axis), " + ", element(load, axis), ")");
      }
      text +=
          sentence("    sums.", load.varies() == Varies::kNever ? sentence("hold(", held++, ", ") : "add(",
                   "static_cast<Sum*>(", slot(tensor.sums_slot(), "pointer"), ") + ", index, ", ",
                   value(term.value), ");\n");
    }
    return text + result(program_.derivative, program_.derivative_tangent);
  }

  std::vector<int> summarised(Varies side) const {
    std::vector<int> nodes = program_.frontier(side);
    nodes.resize(std::min<std::size_t>(nodes.size(), kMostSummarised));
    return nodes;
  }

  std::string summary(Varies side) const {
    const std::vector<int> nodes = summarised(side);
    std::string before;
    std::string during;
    std::string after;
    for (int k = 0; k < static_cast<int>(nodes.size()); ++k) {
      before += sentence("    Extent<", value_type(program_.nodes[nodes[k]]), "> e", k, ";\n");
      during += sentence("    e", k, ".include(", value(nodes[k]), ");\n");
      after += sentence("    side.store(", k, ", e", k, ");\n");
    }
    if (nodes.empty()) return "";
    return sentence(before, "    side.each([&](int ", side == Varies::kByQuery ? "i" : "j",
                    ") FOVEAL_LAMBDA {\n", values(nodes), during, "    });\n", after);
  }

  std::string intervals() const {
    const std::vector<int> fixed = program_.frontier(Varies::kNever);
    std::string text = values(fixed);
    const auto define = [&](int n, const std::string& as) {
      text += sentence("    const Interval r", n, " = ", as, ";\n");
    };
    for (const int n : fixed) define(n, sentence("interval::point(", value(n), ")"));
    for (const Varies side : {Varies::kByQuery, Varies::kByKey}) {
      int k = 0;
      for (const int n : program_.frontier(side)) {
        const char* from = side == Varies::kByQuery ? "queries[" : "keys[";
        define(n, k < kMostSummarised ? sentence(from, k, "]") : anything(program_.nodes[n]));
        ++k;
      }
    }
    for (int n = kInputs; n <= program_.result; ++n) {
      const Node& node = program_.nodes[n];
      if (node.live && node.varies() == Varies::kByScore) define(n, interval(node));
    }
    return sentence(text, "    return r", program_.result, ";\n");
  }

 private:
  static std::string result(int node, int tangent) {
    if (tangent < 0) return sentence("    return ", value(node), ";\n");
    return sentence("    return {", value(node), ", ", value(tangent), "};\n");
  }

  // Roughly what it costs the compiler, which takes long over many loads.
  int cost_of(const Node& node) const {
    if (node.op == Op::kLoad) return program_.tensors[node.integer].gradient != nullptr ? 32 : 16;
    const bool by_library = kFirstNamed <= node.op && node.op < kFirstBounded;
    return by_library ? 8 : 1;
  }

  std::string element(const Node& load, int axis) const {
    return sentence("op::element<", word(program_.operand(load, axis).may_be_negative), ">(",
                    value(load.operand[axis]), ", ", size(program_.tensors[load.integer], axis), ")");
  }

  std::string expression(const Node& node) const {
    std::string first = value(node.operand[0]);
    switch (node.op) {
      case Op::kNumber:
        if (is_real(node.type)) return slot(node.slot, node.type == Type::kSingle ? "single" : "real");
        return slot(node.slot, node.wide ? "integer" : "halves[0]");
      case Op::kConstant: {
        if (std::isnan(node.real)) return "ptx::as_float(0x7FFFFFFFU)";
        if (std::isinf(node.real)) return node.real < 0 ? "-ptx::infinity()" : "ptx::infinity()";
        char text[32];
        std::snprintf(text, sizeof(text), "%a", node.real);
        std::replace(text, text + sizeof(text), ',', '.');  // whatever the locale
        return is_real(node.type) ? text : sentence(node.integer);
      }
      case Op::kLoad:
        return read(program_.tensors[node.integer], [&](int axis) { return element(node, axis); });
      case Op::kCast:
        if (node.type != Type::kInteger || !is_real(program_.operand(node, 0).type)) return first;
        return node.wide ? sentence("op::to_integer(", first, ")") : first;
      case Op::kNarrow:
        if (is_real(node.type))
          return sentence("rounded_to<", stored_type(static_cast<Scalar>(node.integer)), ">(", first, ")");
        return sentence("op::narrow(", first, ", Scalar{", node.integer, "})");
      case Op::kDetach:
      case Op::kSurrogate:
        return first;
      case Op::kElement:
        return sentence("op::element<true>(", first, ", ", value(node.operand[1]), ")");
      case Op::kWhere:
        return sentence(first, " ? ", value(node.operand[1]), " : ", value(node.operand[2]));
      default:
        return call(node);
    }
  }

  std::string call(const Node& node) const {
    const Node& first = program_.operand(node, 0);
    std::string operands = value(node.operand[0]);
    if (node.slot >= 0) {
      return sentence("op::", named(node.op).name, "_by<", word(first.may_be_negative), ">(", operands,
                      ", prepared_divisor(a, ", node.slot, "))");
    }
    bool wide = node.wide || first.wide;
    if (node.arity == 2) {
      operands += sentence(", ", value(node.operand[1]));
      wide = wide || program_.operand(node, 1).wide;
    }
    if (node.op == Op::kMul && node.exact && is_real(node.type))
      return sentence("unfused_product(", operands, ")");
    constexpr Op kFast[] = {Op::kDiv, Op::kExp, Op::kExp2, Op::kLog, Op::kLog2, Op::kTanh, Op::kSigmoid};
    // The fast tanh has 11 bits: as many as the plain formula keeps of a score, but not of a float32 table.
    const bool worthwhile =
        node.op == Op::kTanh ? (node.uses & kUsesScore) != 0 : node.varies() == Varies::kByScore;
    if (program_.approximate && !node.exact && node.type == Type::kSingle && worthwhile &&
        std::ranges::count(kFast, node.op) > 0) {
      return sentence("fast::", named(node.op).name, "(", operands, ")");
    }
    return sentence("op::", named(node.op).name, "<", value_type(first.type, wide), ">(", operands, ")");
  }

  static std::string anything(const Node& node) {
    return node.type == Type::kBool ? "interval::truth(false, true)" : "interval::unknown()";
  }

  // As interval_of does on the host.
  std::string interval(const Node& node) const {
    std::string operands;
    for (int k = 0; k < node.arity; ++k) operands += sentence(k == 0 ? "r" : ", r", node.operand[k]);
    std::string found = "interval::unknown()";
    if (has_interval_rule(node) || node.op == Op::kWhere) {
      found =
          sentence("interval::", node.op == Op::kWhere ? "where" : named(node.op).name, "(", operands, ")");
    } else if (node.op == Op::kCast || node.op == Op::kDetach || node.op == Op::kSurrogate) {
      found = sentence(node.type == Type::kInteger ? "interval::trunc(r" : "(r", node.operand[0], ")");
    } else if (node.op == Op::kElement) {
      found = sentence("interval::element(", operands, ")");
    } else if (node.op == Op::kNarrow) {
      found = sentence("interval::narrow(", operands, ", Scalar{", node.integer, "})");
    } else if (node.op == Op::kLoad) {
      found = scan(node);
    }
    if (is_real(node.type))
      return sentence("interval::as_", node.type == Type::kSingle ? "single(" : "double(", found, ")");
    const bool safe = node.type == Type::kBool || node.op == Op::kMin || node.op == Op::kMax;
    return safe ? found : sentence("interval::as_integer(", found, ")");
  }

  std::string scan(const Node& load) const {
    const Captured& tensor = program_.tensors[load.integer];
    std::string box;
    for (int axis = 0; axis < tensor.axes; ++axis) {
      box += sentence("interval::elements(r", load.operand[axis], ", ", size(tensor, axis), "), ");
    }
    return sentence("interval::scan<", tensor.axes, ">({", box, "}, ", tensor.axes, ", Scalar{",
                    static_cast<int>(tensor.type), "}, [&](const i64* at) { return ",
                    read(tensor, [](int axis) { return sentence("at[", axis, "]"); }), "; })");
  }

  const Program& program_;
  int assumed_;
};

constexpr const char* kPosition = "int b, int h, int i, int j";

// The members that split a mask into a quicker form and the rest, if it has one.
std::string print_quicker_form(const Program& mask) {
  const auto rest = [](const std::string& body) {
    return sentence("  static FOVEAL_INLINE bool rest_of_mask(const FunctionArguments& a, ", kPosition,
                    ") {\n", body, "  }\n");
  };
  if (mask.box_axes > 0) {
    return sentence(
        "  static constexpr int kBoxAxes = ", mask.box_axes, ";\n",
        rest(mask.beside_grid < 0 ? "    return true;\n" : Printer(mask).returning(mask.beside_grid)));
  }
  const int comparison = mask.comparison_of_labels();
  if (comparison < 0) return "";
  const Node& equal = mask.nodes[comparison];
  const char* const type =
      value_type(Type::kInteger, mask.operand(equal, 0).wide || mask.operand(equal, 1).wide);
  std::string text = "  static constexpr bool kLabels = true;\n";
  for (const int label : {equal.operand[0], equal.operand[1]}) {
    const bool of_key = mask.nodes[label].varies() == Varies::kByKey;
    text += sentence("  static FOVEAL_INLINE ", type, of_key ? " key" : " query",
                     "_label(const FunctionArguments& a, int b, int h, int ", of_key ? "j" : "i", ") {\n",
                     Printer(mask).returning(label), "  }\n");
  }
  return text + rest(Printer(mask, comparison).returning(mask.result));
}

}  // namespace

std::string print_functions(const Program* mask, const Program* score, bool selects) {
  std::string text =
      "#include \"masks/generated.cuh\"\n\nnamespace foveal {\nstruct Functions : NoFunctions {\n";
  if (selects) text += "  static constexpr bool kSelects = true;\n";
  if (mask != nullptr) {
    text += sentence("  static constexpr bool kMask = true;\n",
                     Printer(*mask).unrolling("kMaskUnroll", {mask->result}),
                     "  static FOVEAL_INLINE bool mask(const FunctionArguments& a, ", kPosition, ") {\n",
                     Printer(*mask).returning(mask->result), "  }\n", print_quicker_form(*mask));
  }
  if (score != nullptr) {
    const std::string real = value_type(score->nodes[score->result]);
    const i64 held = std::ranges::count(score->terms, Varies::kNever,
                                        [&](GradientTerm term) { return score->nodes[term.load].varies(); });
    text += sentence("  static constexpr bool kScore = true;\n",
                     Printer(*score).unrolling("kScoreUnroll", {score->result}),
                     Printer(*score).unrolling("kGradientUnroll", score->gradient_roots()));
    text += sentence("  static constexpr bool kCapturedGradients = ", word(!score->terms.empty()), ";\n");
    text += sentence("  using Sum = ", score->exact_sums ? sentence("ExactSum<", real, ">") : real, ";\n");
    text += sentence("  using CapturedSums = TileSums<Sum, ", real, ", ", held, ">;\n");
    // With tangents, Real is a Dual, which the body takes apart.
    const bool dual = score->tangent >= 0;
    const std::string given = dual ? "Real given_" : "Real ";
    const auto parts = [&](const char* name) {
      return dual ? sentence("    [[maybe_unused]] const auto [", name, ", ", name, "_tangent] = given_",
                             name, ";\n")
                  : "";
    };
    text +=
        sentence("  template <class Real>\n  static FOVEAL_INLINE Real score(const FunctionArguments& a, ",
                 given, "s, ", kPosition, ") {\n", parts("s"),
                 Printer(*score).returning(score->result, score->tangent), "  }\n");
    text += sentence("  template <class Real, class Sums>\n  static FOVEAL_INLINE Real score_gradient(",
                     "const FunctionArguments& a, ", given, "s, ", given, "upstream, ", kPosition,
                     ", Sums& sums) {\n", parts("s"), parts("upstream"), Printer(*score).gradient(), "  }\n");
  }
  return text + "};\n}  // namespace foveal\n";
}

std::string print_mask_tiles(const Program& mask) {
  const Printer printer(mask);
  std::string text = "#include \"masks/classify.cuh\"\n\nnamespace foveal {\nstruct MaskTiles {\n";
  for (const Varies side : {Varies::kByQuery, Varies::kByKey}) {
    const bool queries = side == Varies::kByQuery;
    text += sentence("  static constexpr int ",
                     queries ? "kQueryValues = " : "kKeyValues = ", printer.summarised(side).size(),
                     ";\n  static FOVEAL_INLINE void summarise_", queries ? "queries" : "keys",
                     "(const FunctionArguments& a, int b, int h, const Side& side) {\n",
                     printer.summary(side), "  }\n");
  }
  if (!mask.details.empty()) {
    const int index = mask.details[0];
    const int size = mask.details[1];
    text += sentence("  static constexpr int kInFlight = ", printer.unrolled({mask.result}, 16), ";\n");
    text += sentence(
        "  static FOVEAL_INLINE BadLookup lookup(const FunctionArguments& a, int b, int h, int i, int j) {\n",
        printer.values({mask.result, index, size}), "    return {", value(mask.result), ", ", value(index),
        ", ", value(size), "};\n  }\n");
  }
  return sentence(text, "  static FOVEAL_INLINE Interval bound(const FunctionArguments& a, int b, int h, ",
                  "Summary queries, Summary keys) {\n", printer.intervals(),
                  "  }\n};\n}  // namespace foveal\n");
}

}  // namespace foveal::expr
