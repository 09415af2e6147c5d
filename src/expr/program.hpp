// The expression graph of one function: typed, differentiated, and bound to the arguments of one call.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "expr/operations.hpp"
#include "formula/functions.hpp"
#include "foveal/functions.hpp"
#include "masks/intervals.hpp"
#include "masks/neighbourhood.hpp"
#include "masks/sums.hpp"
#include "problem/describe.hpp"
#include "problem/selection.hpp"

namespace foveal::expr {

using problem::refuse;
using problem::sentence;

constexpr int kMaxOperations = 8192;
constexpr int kInputs = 8;

// In the order of promotion. An integer means an i64.
enum class Type : u8 { kBool, kInteger, kSingle, kDouble };
constexpr bool is_real(Type type) { return type >= Type::kSingle; }

// Sets of inputs.
constexpr u8 uses_of(Op input) { return static_cast<u8>(1 << static_cast<int>(input)); }
constexpr u8 kUsesB = uses_of(Op::kB), kUsesH = uses_of(Op::kH);
constexpr u8 kUsesI = uses_of(Op::kI), kUsesJ = uses_of(Op::kJ);
constexpr u8 kUsesScore = static_cast<u8>(~(kUsesB | kUsesH | kUsesI | kUsesJ));

// What a value changes with inside one tile.
enum class Varies : u8 { kNever, kByQuery, kByKey, kByScore };

// Operands come before their users, and have the type that the operation works in.
struct Node {
  Op op = Op::kConstant;
  Type type = Type::kBool;
  u8 arity = 0;
  u8 uses = 0;
  std::array<int, kMaxCapturedAxes> operand{};
  // An integer's value; a real constant's bits; the tensor of a load; the Scalar of a narrowing.
  i64 integer = 0;
  double real = 0;    // the value of a number or constant
  bool weak = false;  // a Python number: it takes the precision of what it meets

  // Set by binding.
  bool live = false;
  bool exact = false;  // it feeds a comparison or an integer, so no approximation will do
  bool wide = false;   // an integer that may not fit 32 bits
  bool may_be_negative = false;
  int slot = -1;  // of a number, or of a division's prepared divisor

  Varies varies() const {
    const int by = ((uses & kUsesI) != 0 ? 1 : 0) + ((uses & kUsesJ) != 0 ? 2 : 0);
    return (uses & kUsesScore) != 0 ? Varies::kByScore : static_cast<Varies>(by);
  }
};

struct Captured {
  void* data = nullptr;
  Scalar type = Scalar::kF32;
  int axes = 0;
  std::array<i64, kMaxCapturedAxes> size{}, stride{};
  i64 elements = 1;
  // Its slots hold the address; each axis's size and stride, in one slot or two if wide; the sums' address.
  int slot = -1;
  bool wide = false;

  void* gradient = nullptr;  // null: not wanted
  Scalar gradient_type = Scalar::kF32;
  std::array<i64, kMaxCapturedAxes> gradient_stride{};
  i64 first_sum = 0;
  int tangent = -1;  // the tensor that holds it

  int axis_slot(int axis) const { return slot + 1 + axis * (wide ? 2 : 1); }
  int sums_slot() const { return axis_slot(axes); }
};

// A term of a captured tensor's gradient: `value` belongs to the element that `load` reads.
struct GradientTerm {
  int load, value;
};

struct Program {
  const char* argument = "";  // "mask" or "score_mod", for errors
  std::vector<Node> nodes;
  std::vector<Captured> tensors;
  int result = 0;
  std::optional<problem::Selected> selected;  // ANDed with the result
  bool only_selects = false;                  // then the result is true
  int derivative = -1;                        // upstream times the derivative by the score
  // A neighbourhood is part of `result`: its axes, outermost first, or in box order their number.
  std::vector<GridAxis> grid;
  int box_axes = 0;
  int beside_grid = -1;  // what is ANDed with it, if anything
  // Where a pass carries tangents: those of `result` and `derivative`. The terms are then tangents too.
  int tangent = -1, derivative_tangent = -1;
  std::vector<GradientTerm> terms;
  std::vector<int> details;  // see expr/lookups.hpp, as for `guarded`
  bool guarded = false;
  i64 gradient_elements = 0;
  bool approximate = false;  // the inputs have 16 bits, so the special-function unit is good enough
  bool exact_sums = false;   // gradients are summed in ExactSum, and so repeat bit for bit
  std::string key;

  const Node& operand(const Node& node, int n) const { return nodes[node.operand[n]]; }
  u8 uses() const { return nodes[result].uses; }
  // The size of one element of the sums on the GPU.
  i64 sum_bytes() const {
    if (nodes[result].type == Type::kDouble) return exact_sums ? sizeof(ExactSum<double>) : sizeof(double);
    return exact_sums ? sizeof(ExactSum<float>) : sizeof(float);
  }
  // Whether it reads a tensor at a place that changes in that way.
  bool looks_up(Varies by) const;
  // A term of a mask's AND that says a query's label equals a key's, or -1. Labels are read from a tensor, or
  // are quotients, so that neighbours are likely to have the same.
  int comparison_of_labels() const;
  // Which nodes `roots` need, themselves included.
  std::vector<bool> needed_by(const std::vector<int>& roots) const;
  // The roots of the backward pass: the derivative, the terms and their indices.
  std::vector<int> gradient_roots() const;
  // The nodes of one side that the result, or a node of both sides, reads. Tiles know their exact ranges.
  std::vector<int> frontier(Varies side) const;

  // These append a node and return its number. `cast` may return its argument.
  int append(const Node& node);
  int append(Op op, Type type, std::initializer_list<int> operands);
  int constant(Type type, double value);
  int cast(int node, Type type);
};

// `result_type` is kBool for a mask, and the type of the score otherwise.
Program parse(const char* argument, const Function& function, Type result_type);
void differentiate(Program& program, bool with_tangents);
// Chooses widths, packs the arguments from `next_slot` on, and sets the key.
void bind(Program& program, const Problem& problem, FunctionArguments& arguments, int& next_slot);

// Whether masks/intervals.hpp has a function of the operation's name for this node.
bool has_interval_rule(const Node& node);
// A node's interval from those of all earlier nodes. Not for inputs; a load gives all that its type can hold.
Interval interval_of(const Program& program, const Node& node, const Interval* known);
// The values that b, h, i and j take in one call.
using Positions = std::array<Interval, 4>;
// The interval of every node. That of node `assumed`, if any, is taken to be `assumption`.
std::vector<Interval> ranges_of(const Program& program, const Positions& positions, int assumed = -1,
                                Interval assumption = {});

// Device code for foveal::Functions; either function may be null.
std::string print_functions(const Program* mask, const Program* score, bool selects = false);
// Device code for foveal::MaskTiles, which masks/classify.cuh and masks/lookups.cuh take.
std::string print_mask_tiles(const Program& mask);
// The values of one side that the GPU summarises. Past this many, they count as unknown.
constexpr int kMostSummarised = 47;
// The shared memory that holds those of 32 tiles on each side.
int summary_bytes(const Program& mask);

// The length of the runs of queries (`side` is kUsesI) or keys in which the tables that both index are read
// at one place, as by `i // 64`. It is 0 if there is no such table.
int lookup_step(const Program& program, u8 side);

// Whether a score function is score + f(b, h, j - i).
bool is_relative_bias(const Program& program);

}  // namespace foveal::expr
