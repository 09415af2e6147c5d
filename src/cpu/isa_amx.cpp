// The matrix products for AMX. All else of such a CPU's work is in isa_avx512.cpp.
#ifdef __x86_64__
#include "cpu/simd/target.hpp"

#define FOVEAL_ISA amx
#define FOVEAL_AMX
#define FOVEAL_X86 512
#define FOVEAL_VECTOR_BYTES 64
#define FOVEAL_VECTOR_REGISTERS 32

FOVEAL_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512bf16,amx-tile,amx-bf16")
#include "cpu/simd/unit.hpp"
FOVEAL_END_TARGET

namespace foveal::cpu {
constinit const MatrixUnit<float> kAmx = amx::kUnit;
}
#endif
