// The kernels for the compiler's default target: NEON on Arm, SSE2 on x86-64.
#include "cpu/simd/target.hpp"

#define FOVEAL_ISA portable
#define FOVEAL_X86 0
// The tests set both, to run the shapes of AVX-512 on any machine.
#ifndef FOVEAL_VECTOR_BYTES
#define FOVEAL_VECTOR_BYTES 16
#ifdef __aarch64__
#define FOVEAL_VECTOR_REGISTERS 32
#else
#define FOVEAL_VECTOR_REGISTERS 16
#endif
#endif

#include "cpu/simd/table.hpp"
#include "cpu/simd/unit.hpp"

namespace foveal::cpu {
constinit const InstructionSet kPortable{"portable", portable::kKernels<float>, portable::kKernels<double>};
constinit const MatrixUnit<float> kModelOfAmx = portable::kUnit;
}  // namespace foveal::cpu
