// What can be read off a graph: ranges, widths, the place of each argument, and its form.
#include <algorithm>
#include <climits>
#include <cstdlib>
#include <numeric>

#include "expr/program.hpp"

namespace foveal::expr {

namespace {

// Kernels evaluate positions up to a tile past the end.
constexpr int kOverhang = 512;

Interval apply_rule(Op op, Interval a, Interval b) {
  switch (op) {
#define FOVEAL_CASE(op, name, kind, gradient) \
  case Op::op:                                \
    return call_with<interval::name>(a, b);
    FOVEAL_BOUNDED_OPS(FOVEAL_CASE)
#undef FOVEAL_CASE
    default:
      return interval::unknown();
  }
}

void choose_widths(Program& program, const Problem& problem) {
  const Offsets& by = problem.offsets;
  const std::vector<Interval> range = ranges_of(program, {{{0, 1.0 * by.batch + problem.batch},
                                                           {0, 1.0 * by.head + problem.heads},
                                                           {0, 1.0 * by.query + problem.seq_q + kOverhang},
                                                           {0, 1.0 * by.key + problem.seq_kv + kOverhang}}});
  for (std::size_t n = kInputs; n < program.nodes.size(); ++n) {
    Node& node = program.nodes[n];
    if (!node.live || node.type != Type::kInteger) continue;
    node.wide = range[n].low < INT_MIN || range[n].high > INT_MAX;
    node.may_be_negative = range[n].low < 0;
  }
}

void mark_exact(Program& program) {
  for (int n = program.result; n >= kInputs; --n) {
    const Node& node = program.nodes[n];
    const Kind kind = kind_of(node.op);
    const bool jumps = !is_real(node.type) || kind == Kind::kRounding || kind == Kind::kQuotient;
    if (!node.live || !(jumps || node.exact)) continue;
    for (int k = 0; k < node.arity; ++k) program.nodes[node.operand[k]].exact = true;
  }
}

class Packer {
 public:
  Packer(Program& program, FunctionArguments& arguments, int& next_slot)
      : program_(program), arguments_(arguments), next_(next_slot) {}

  void pack(bool problem_is_empty) {
    for (Node& node : program_.nodes) {
      if (!node.live) continue;
      if (node.op == Op::kLoad) pack_tensor(program_.tensors[node.integer], problem_is_empty);
      if (has_prepared_divisor(node)) {
        const Divisor divisor = Divisor::of(static_cast<int>(program_.operand(node, 1).integer));
        node.slot = take(2);
        arguments_.slot[node.slot].halves[0] = divisor.value;
        arguments_.slot[node.slot].halves[1] = divisor.shift;
        arguments_.slot[node.slot + 1].halves[0] = static_cast<int>(divisor.multiplier);
      }
      if (node.op == Op::kNumber) pack_number(node);
    }
  }

 private:
  int take(int count) {
    next_ += count;
    if (next_ > FunctionArguments::kSlots) {
      refuse(program_.argument, " captures too many tensors and numbers: ",
             "together, mask and score_mod have room for about 30 tensors or 100 numbers. ",
             "Gather them in one tensor, and index it.");
    }
    return next_ - count;
  }

  bool has_prepared_divisor(const Node& node) const {
    if ((node.op != Op::kFloorDiv && node.op != Op::kMod) || node.type != Type::kInteger) return false;
    const Node& divisor = program_.operand(node, 1);
    return divisor.op == Op::kNumber && divisor.integer > 0 && !divisor.wide &&
           !program_.operand(node, 0).wide;
  }

  void pack_number(Node& node) {
    node.slot = take(1);
    FunctionArguments::Slot& slot = arguments_.slot[node.slot];
    if (node.type == Type::kDouble) {
      slot.real = node.real;
    } else if (node.type == Type::kSingle) {
      slot.single = static_cast<float>(node.real);
    } else if (node.wide) {
      slot.integer = node.integer;
    } else {
      slot.halves[0] = static_cast<int>(node.integer);
    }
  }

  void pack_tensor(Captured& tensor, bool problem_is_empty) {
    if (tensor.slot >= 0) return;
    if ((tensor.elements <= 0 || tensor.data == nullptr) && !problem_is_empty) {
      refuse(program_.argument, " indexes a tensor that has no elements.");
    }
    i64 span = 0;
    for (int axis = 0; axis < tensor.axes; ++axis) span += tensor.size[axis] * std::abs(tensor.stride[axis]);
    tensor.wide = std::max(span, tensor.elements) > INT_MAX;
    tensor.slot = take(1 + tensor.axes * (tensor.wide ? 2 : 1) + (tensor.type <= Scalar::kF64 ? 1 : 0));
    arguments_.set_pointer(tensor.slot, tensor.data);
    for (int axis = 0; axis < tensor.axes; ++axis) {
      FunctionArguments::Slot* slot = arguments_.slot + tensor.axis_slot(axis);
      if (tensor.wide) {
        slot[0].integer = tensor.size[axis];
        slot[1].integer = tensor.stride[axis];
      } else {
        slot->halves[0] = static_cast<int>(tensor.size[axis]);
        slot->halves[1] = static_cast<int>(tensor.stride[axis]);
      }
    }
  }

  Program& program_;
  FunctionArguments& arguments_;
  int& next_;
};

// All that the printer reads, and nothing that only a kernel's arguments hold.
std::string key_of(const Program& program) {
  std::string key;
  key.reserve(program.nodes.size() * 8);
  const auto put = [&](i64 number) {
    for (auto rest = static_cast<u64>(number + 1);; rest >>= 5) {
      key += static_cast<char>((rest < 32 ? '0' : 'P') + rest % 32);
      if (rest < 32) break;
    }
  };
  for (const Node& node : program.nodes) {
    if (!node.live) {
      key += '.';
      continue;
    }
    put(static_cast<int>(node.op));
    put(static_cast<int>(node.type) + 4 * node.wide);
    put(node.slot);
    const bool signs_matter = node.op == Op::kLoad || node.slot >= 0;
    for (int k = 0; k < node.arity; ++k) {
      put(2 * node.operand[k] + (signs_matter && program.operand(node, k).may_be_negative));
    }
    if (node.op != Op::kNumber) put(node.integer);
    if (node.op != Op::kLoad) continue;
    const Captured& tensor = program.tensors[node.integer];
    put(tensor.slot);
    put(4 * static_cast<int>(tensor.type) + 2 * tensor.wide + (tensor.gradient != nullptr));
  }
  put(program.tangent);
  put(program.box_axes);
  put(4 * program.result + 2 * program.approximate + program.exact_sums);
  return key;
}

}  // namespace

bool Program::looks_up(Varies by) const {
  return std::ranges::any_of(
      nodes, [by](const Node& node) { return node.live && node.op == Op::kLoad && node.varies() == by; });
}

std::vector<bool> Program::needed_by(const std::vector<int>& roots) const {
  std::vector<bool> needed(nodes.size());
  for (const int root : roots) needed[root] = true;
  for (std::size_t n = nodes.size(); n-- > 0;) {
    for (int k = 0; needed[n] && k < nodes[n].arity; ++k) needed[nodes[n].operand[k]] = true;
  }
  return needed;
}

std::vector<int> Program::gradient_roots() const {
  if (derivative < 0) return {};
  std::vector<int> roots{derivative};
  if (derivative_tangent >= 0) roots.push_back(derivative_tangent);
  for (const GradientTerm& term : terms) {
    const Node& load = nodes[term.load];
    roots.push_back(term.value);
    roots.insert(roots.end(), load.operand.begin(), load.operand.begin() + load.arity);
  }
  return roots;
}

int Program::comparison_of_labels() const {
  const auto is_label = [](const Node& node) {
    const bool of_one_side = node.varies() == Varies::kByQuery || node.varies() == Varies::kByKey;
    return of_one_side && node.type == Type::kInteger && (node.op == Op::kLoad || node.op == Op::kFloorDiv);
  };
  std::vector<bool> is_term(nodes.size());
  is_term[result] = true;
  for (int n = result; n >= 0; --n) {
    const Node& node = nodes[n];
    if (!is_term[n] || node.type != Type::kBool || node.varies() != Varies::kByScore) continue;
    if (node.op == Op::kEq && is_label(operand(node, 0)) && is_label(operand(node, 1))) return n;
    if (node.op == Op::kMin) is_term[node.operand[0]] = is_term[node.operand[1]] = true;
  }
  return -1;
}

std::vector<int> Program::frontier(Varies side) const {
  std::vector<bool> read(nodes.size());
  read[result] = true;
  for (const Node& node : nodes) {
    if (!node.live || node.varies() != Varies::kByScore) continue;
    for (int k = 0; k < node.arity; ++k) read[node.operand[k]] = true;
  }
  std::vector<int> found;
  for (int n = 0; n <= result; ++n) {
    if (read[n] && nodes[n].varies() == side) found.push_back(n);
  }
  return found;
}

int summary_bytes(const Program& mask) {
  std::size_t values = 0;
  for (const Varies side : {Varies::kByQuery, Varies::kByKey})
    values += std::min<std::size_t>(mask.frontier(side).size(), kMostSummarised);
  return static_cast<int>(values * 32 * sizeof(Interval));
}

bool has_interval_rule(const Node& node) {
  return node.op >= kFirstBounded && !(is_real(node.type) && kind_of(node.op) == Kind::kQuotient);
}

Interval interval_of(const Program& program, const Node& node, const Interval* known) {
  const Interval a = known[node.operand[0]];
  const Interval b = known[node.operand[1]];
  Interval found = interval::unknown();
  if (has_interval_rule(node)) {
    found = apply_rule(node.op, a, b);
  } else if (node.op == Op::kNumber || node.op == Op::kConstant) {
    found = {node.real, node.real};
  } else if (node.op == Op::kLoad) {
    found = interval::of_type(program.tensors[node.integer].type);
  } else if (node.op == Op::kWhere) {
    found = interval::where(a, b, known[node.operand[2]]);
  } else if (node.op == Op::kCast || node.op == Op::kDetach || node.op == Op::kSurrogate) {
    found = node.type == Type::kInteger ? interval::trunc(a) : a;
  } else if (node.op == Op::kElement) {
    found = interval::element(a, b);
  } else if (node.op == Op::kNarrow) {
    found = interval::narrow(a, static_cast<Scalar>(node.integer));
  }
  if (is_real(node.type))
    return (node.type == Type::kSingle ? interval::as_single : interval::as_double)(found);
  // These cannot overflow, so one end may stay known: a clamp of any integer has a range.
  return node.op == Op::kMin || node.op == Op::kMax ? found : interval::as_integer(found);
}

std::vector<Interval> ranges_of(const Program& program, const Positions& positions, int assumed,
                                Interval assumption) {
  std::vector<Interval> range(program.nodes.size(), interval::unknown());
  std::ranges::copy(positions, range.begin() + static_cast<int>(Op::kB));
  for (int n = 0; n < static_cast<int>(range.size()); ++n) {
    if (n >= kInputs) range[n] = interval_of(program, program.nodes[n], range.data());
    if (n == assumed) range[n] = assumption;
  }
  return range;
}

void bind(Program& program, const Problem& problem, FunctionArguments& arguments, int& next_slot) {
  std::vector<int> roots = program.gradient_roots();
  roots.push_back(program.result);
  if (program.tangent >= 0) roots.push_back(program.tangent);
  roots.insert(roots.end(), program.details.begin(), program.details.end());
  const std::vector<bool> live = program.needed_by(roots);
  for (std::size_t n = 0; n < live.size(); ++n) program.nodes[n].live = live[n];
  choose_widths(program, problem);
  mark_exact(program);
  const bool empty = problem.batch == 0 || problem.heads == 0 || problem.seq_q == 0 || problem.seq_kv == 0;
  Packer(program, arguments, next_slot).pack(empty);
  program.key = key_of(program);
}

int lookup_step(const Program& program, u8 side) {
  std::vector<int> steps(program.nodes.size());  // of each node; 0 if it does not change
  int found = 0;
  for (int n = 0; n <= program.result; ++n) {
    const Node& node = program.nodes[n];
    steps[n] = int{n < kInputs && node.uses == side};
    for (int k = 0; k < node.arity; ++k) steps[n] = std::gcd(steps[n], steps[node.operand[k]]);
    const bool divides = node.op == Op::kFloorDiv || node.op == Op::kTruncDiv || node.op == Op::kShr;
    if (divides && node.operand[0] < kInputs && steps[n] != 0 && program.operand(node, 1).op == Op::kNumber) {
      const i64 by = std::clamp<i64>(program.operand(node, 1).integer, 1, kMaxLength);
      steps[n] = static_cast<int>(node.op == Op::kShr ? 1 << std::min<i64>(by, 29) : by);
    }
    if (node.live && node.op == Op::kLoad && node.varies() == Varies::kByScore)
      found = std::gcd(found, steps[n]);
  }
  return found;
}

bool is_relative_bias(const Program& program) {
  // How far each value moves when i and j both move by one. A value that moves by 0 depends on j - i alone.
  constexpr int kOther = INT_MIN;
  constexpr int kLargest = 1 << 20;
  std::vector<int> moves(program.nodes.size(), kOther);
  std::vector<bool> adds_to_score(program.nodes.size());
  const auto input = [](Op op) { return static_cast<int>(op); };
  moves[input(Op::kB)] = moves[input(Op::kH)] = 0;
  moves[input(Op::kI)] = moves[input(Op::kJ)] = 1;
  adds_to_score[input(Op::kScore)] = true;

  for (int n = kInputs; n <= program.result; ++n) {
    const Node& node = program.nodes[n];
    const auto* operands = node.operand.data();
    const int a = moves[operands[0]];
    const int b = moves[operands[1]];
    const auto all = [&](auto test) { return std::all_of(operands, operands + node.arity, test); };
    if (node.op == Op::kAdd || node.op == Op::kSub) {
      adds_to_score[n] = (adds_to_score[operands[0]] && b == 0) ||
                         (node.op == Op::kAdd && adds_to_score[operands[1]] && a == 0);
    }
    if (all([&](int k) { return moves[k] == 0; })) {
      moves[n] = 0;
    } else if (is_real(node.type) ||
               !all([&](int k) { return moves[k] > -kLargest && moves[k] < kLargest; })) {
      continue;
    } else if (node.op == Op::kAdd || node.op == Op::kSub || node.op == Op::kNeg) {
      moves[n] = node.op == Op::kAdd ? a + b : node.op == Op::kSub ? a - b : -a;
    } else if (a == b && (is_comparison(node.op) || node.op == Op::kMin || node.op == Op::kMax)) {
      moves[n] = is_comparison(node.op) ? 0 : a;
    } else if (node.op == Op::kWhere && a == 0 && b == moves[operands[2]]) {
      moves[n] = b;
    }
  }
  return adds_to_score[program.result];
}

}  // namespace foveal::expr
