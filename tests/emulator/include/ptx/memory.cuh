// The host version of kernels/ptx/memory.cuh.
#pragma once

#include "emulator/instructions.hpp"
#include "ptx/math.cuh"

namespace foveal::ptx {

inline u32 shared_base() { return emulator::kSharedBase; }

template <class T>
T load_shared(u32 address) {
  return *static_cast<const T*>(emulator::read_shared(address, sizeof(T), alignof(T)));
}
template <class T>
void store_shared(u32 address, const T& value) {
  emulator::write_shared(address, &value, sizeof(T), alignof(T));
}

inline void set_shared_bits(u32 address, u32 bits) {
  store_shared(address, load_shared<u32>(address) | bits);
}

template <class T>
T load(const T* pointer) {
  return *static_cast<const T*>(emulator::read_global(pointer, sizeof(T), alignof(T)));
}
template <class T>
void store(T* pointer, const T& value) {
  *static_cast<T*>(emulator::write_global(pointer, sizeof(T), alignof(T))) = value;
}
template <class T>
void pin(T*& /*pointer*/) {}
template <class T>
T load_if(bool wanted, const T* pointer) {
  return wanted ? load(pointer) : T{};
}
inline Floats4 load_run_if(bool wanted, const Floats4* pointer) { return load_if(wanted, pointer); }
inline void prefetch(const float* pointer) { load(pointer); }
inline Floats4 load_coherent(const Floats4* pointer) { return load(pointer); }

// Threads change only inside the machine's calls, so every update is atomic.
template <class T>
T atomic_add(T* pointer, T value) {
  const T before = load(pointer);
  store<T>(pointer, before + value);
  return before;
}
inline void fence_global() {}

inline int exchange_in_order(int* pointer, int value) {
  const int before = load(pointer);
  store(pointer, value);
  return before;
}
inline void add_tiny(float* pointer, float value) { atomic_add(pointer, value); }
inline float flushed_sum(float a, float b) {
  const auto flushed = [](float x) { return __builtin_fabsf(x) < 0x1p-126F ? 0 : x; };
  return flushed(flushed(a) + flushed(b));
}
inline void add(float* pointer, float value) { store(pointer, flushed_sum(load(pointer), value)); }
inline void add(Floats2* pointer, Floats2 v) {
  const Floats2 sum = load(pointer);
  store(pointer, {flushed_sum(sum.x, v.x), flushed_sum(sum.y, v.y)});
}
inline void add(Floats4* pointer, Floats4 v) {
  const Floats4 sum = load(pointer);
  store(pointer,
        {flushed_sum(sum.x, v.x), flushed_sum(sum.y, v.y), flushed_sum(sum.z, v.z), flushed_sum(sum.w, v.w)});
}
template <class T>
void add_pairs(u32* pointer, u32 pair) {
  const Floats2 sum = unpack<T>(load(pointer));
  const Floats2 term = unpack<T>(pair);
  store(pointer, pack<T>(sum.x + term.x, sum.y + term.y));
}
template <class T>
void add_pairs(Words2* pointer, Words2 v) {
  load(pointer);  // for its alignment
  add_pairs<T>(&pointer->x, v.x);
  add_pairs<T>(&pointer->y, v.y);
}

inline int peek(const int* pointer) { return emulator::load_acquire(pointer); }
inline int load_acquire(const int* pointer) { return emulator::load_acquire(pointer); }
inline void add_release(int* pointer, int value) { atomic_add(pointer, value); }

template <bool Transpose>
Words4 load_matrices(u32 row_address) {
  return emulator::load_matrices(row_address, Transpose);
}
inline u32 transpose_matrix(u32 word) {
  const int lane = emulator::identity.thread % 32;
  const auto element = [&](int row) {
    return emulator::shuffle(word, 4 * row + lane / 8) >> (lane / 4 % 2 * 16) & 0xFFFF;
  };
  const u64 low = element(lane % 4 * 2);
  return static_cast<u32>(low | element(lane % 4 * 2 + 1) << 16);
}
template <bool Transpose>
void store_matrices(u32 row_address, Words4 m) {
  emulator::store_matrices(row_address, m, Transpose);
}

}  // namespace foveal::ptx
