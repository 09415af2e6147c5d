// Chooses the instruction set at run time.
#include <cstdlib>
#include <cstring>
#include <string>
#include <vector>

#if defined(__x86_64__) && defined(__linux__)
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

#include "cpu/kernels.hpp"
#include "foveal/errors.hpp"

namespace foveal::cpu {
namespace {

#if defined(__x86_64__) && defined(__linux__)
bool has_amx() {
  const auto has = [](int subleaf, int word, int bit) {
    unsigned words[4] = {};
    return __get_cpuid_count(7, subleaf, words, words + 1, words + 2, words + 3) && (words[word] >> bit & 1);
  };
  return has(0, 3, 22) && has(0, 3, 24) && has(1, 0, 5);  // AMX-BF16, AMX-TILE and AVX512-BF16
}

// Linux wants to be asked, since the registers make every signal's frame larger. It may refuse.
bool may_use_amx() {
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  static const bool granted = __builtin_cpu_supports("avx512bw") && has_amx() &&
                              syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
  return granted;
}
#endif

// Widest first.
std::vector<const InstructionSet*> runnable_sets() {
#ifdef __x86_64__
  // Every CPU with AVX2 and FMA has F16C, which not every compiler can ask about.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
      return {&kAvx512, &kAvx2, &kPortable};
    }
    return {&kAvx2, &kPortable};
  }
#endif
  return {&kPortable};
}

InstructionSet with_unit(InstructionSet set, const char* name, const MatrixUnit<float>& unit) {
  set.name = name;
  set.f32.unit = &unit;
  return set;
}

// Null if this CPU has none.
const InstructionSet* set_with_amx() {
#if defined(__x86_64__) && defined(__linux__)
  static const InstructionSet set = with_unit(kAvx512, "amx", kAmx);
  if (may_use_amx()) return &set;
#endif
  return nullptr;
}

}  // namespace

const InstructionSet& instruction_set(Scalar inputs) {
  static const std::vector<const InstructionSet*> sets = runnable_sets();
  static const InstructionSet model = with_unit(kPortable, "amx-model", kModelOfAmx);
  const bool for_unit = inputs == Scalar::kBF16;
  const char* wanted = std::getenv("_FOVEAL_CPU_ISA");
  if (!wanted || !*wanted) return for_unit && set_with_amx() ? *set_with_amx() : *sets.front();
  if (std::strcmp(wanted, model.name) == 0) return for_unit ? model : kPortable;
  if (std::strcmp(wanted, "amx") == 0 && set_with_amx()) return for_unit ? *set_with_amx() : *sets.front();
  std::string names;
  for (const InstructionSet* set : sets) {
    if (std::strcmp(set->name, wanted) == 0) return *set;
    names += std::string(set->name) + ", ";
  }
  throw InvalidValue(std::string("_FOVEAL_CPU_ISA is \"") + wanted + "\", but this CPU runs only: " + names +
                     (set_with_amx() ? "amx, " : "") + model.name + ".");
}

}  // namespace foveal::cpu
