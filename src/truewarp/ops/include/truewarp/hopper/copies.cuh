// Copies between global memory and swizzled tiles in shared memory, mostly by the copy engine (TMA).
//
// A swizzled tile has rows of 128 bytes and starts on a multiple of 1024. Within row r, the 16-byte
// vector v lies at place v ^ (r % 8), so that a column of vectors covers all the banks.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <array>

#include "truewarp/cuda/launch.cuh"
#include "truewarp/hopper/barriers.cuh"

namespace truewarp::hopper {

constexpr int kSwizzleBytes = 128;
constexpr int kTileAlignment = 1024;

__device__ __forceinline__ uint32_t swizzled(uint32_t row, uint32_t vector) {
  return row * kSwizzleBytes + (vector ^ (row % 8)) * static_cast<uint32_t>(kVectorBytes);
}

// One dimension of a tensor, in elements, and how much of it a copy moves.
struct Extent {
  int64_t size, stride;
  uint32_t box;
};

// Whether the copy engine can address `tensor` through these extents, innermost first.
template <size_t kRank>
bool can_map(Tensor tensor, const std::array<Extent, kRank>& extents) {
  bool can = extents[0].stride == 1 && reinterpret_cast<uintptr_t>(tensor.data_ptr()) % kVectorBytes == 0;
  for (size_t i = 0; i < kRank; ++i) {
    const int64_t bytes = extents[i].stride * (tensor.dtype().bits / 8);
    can = can && extents[i].size > 0 && extents[i].size <= INT32_MAX;
    if (i > 0 && extents[i].size > 1)
      can = can && bytes > 0 && bytes % kVectorBytes == 0 && bytes < 1LL << 40;
  }
  return can;
}

// Describes a tensor of 16- or 32-bit elements that `can_map` accepts. Loads give zeros beyond its edges,
// and stores are dropped there. A kernel must take the result within a __grid_constant__ argument.
template <size_t kRank>
CUtensorMap tensor_map(Tensor tensor, const std::array<Extent, kRank>& extents,
                       CUtensorMapSwizzle swizzle = CU_TENSOR_MAP_SWIZZLE_128B) {
  // Asking the runtime for it spares the library a link to the driver, which a build machine may lack.
  static const auto encode = [] {
    void* function = nullptr;
    check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault));
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  const int element_bytes = tensor.dtype().bits / 8;
  cuuint64_t sizes[kRank], strides[kRank];
  cuuint32_t box[kRank], steps[kRank];
  for (size_t i = 0; i < kRank; ++i) {
    sizes[i] = extents[i].size;
    strides[i] = extents[i].size > 1 ? extents[i].stride * element_bytes : kVectorBytes;
    box[i] = extents[i].box;
    steps[i] = 1;
  }
  CUtensorMap map;
  const auto attempt = [&] {
    return encode(&map, element_bytes == 2 ? CU_TENSOR_MAP_DATA_TYPE_UINT16 : CU_TENSOR_MAP_DATA_TYPE_UINT32,
                  kRank, tensor.data_ptr(), sizes, strides + 1, box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE,
                  swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  };
  CUresult status = attempt();
  if (status == CUDA_ERROR_INVALID_CONTEXT) {
    // A thread has no context until the runtime gives it one.
    const DeviceGuard guard(tensor.device().device_id);
    check(cudaSetDevice(tensor.device().device_id));
    status = attempt();
  }
  if (status != CUDA_SUCCESS)
    TVM_FFI_THROW(RuntimeError) << "CUDA refused a tensor map with error " << static_cast<int>(status);
  return map;
}

// How long the L2 cache should keep what a load brings.
enum class Reuse : uint64_t { kUsual = 0x1000000000000000, kNever = 0x12F0000000000000 };

__device__ __forceinline__ void prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// One thread starts the load of a box, whose bytes `full` must expect. Coordinates go innermost first.
__device__ __forceinline__ void load_box(uint32_t target, const CUtensorMap& map, int4 at, Barrier& full) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(target),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(full.address()),
      "l"(static_cast<uint64_t>(Reuse::kUsual))
      : "memory");
}

// The same for a map of five dimensions whose box spans all but the last.
__device__ __forceinline__ void load_box(uint32_t target, const CUtensorMap& map, int at, Barrier& full,
                                         Reuse reuse) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {0, 0, 0, 0, %2}], [%3], %4;" ::"r"(target),
      "l"(&map), "r"(at), "r"(full.address()), "l"(static_cast<uint64_t>(reuse))
      : "memory");
}

// Loads a box once for all the cluster's blocks in the bit mask `blocks`, each of which must expect it.
__device__ __forceinline__ void multicast_box(uint32_t target, const CUtensorMap& map, int4 at, Barrier& full,
                                              uint16_t blocks) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
      ".L2::cache_hint [%0], [%1, {%2, %3, %4, %5}], [%6], %7, %8;" ::"r"(target),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(full.address()), "h"(blocks),
      "l"(static_cast<uint64_t>(Reuse::kUsual))
      : "memory");
}

// Brings a run of whole, aligned vectors into the L2 cache.
__device__ __forceinline__ void prefetch_bytes(const void* start, uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(start), "r"(bytes) : "memory");
}

// Starts the store of a box. Its writers must first `publish_shared_memory`, and then synchronise.
__device__ __forceinline__ void store_box(const CUtensorMap& map, int2 at, uint32_t source) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];" ::"l"(&map),
               "r"(at.x), "r"(at.y), "r"(source)
               : "memory");
}

__device__ __forceinline__ void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until at most `kPending` of this thread's committed groups of stores still read shared memory.
template <int kPending>
__device__ __forceinline__ void await_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// Starts a copy of 16 aligned bytes without the copy engine, or writes zeros if they are not `wanted`.
__device__ __forceinline__ void copy_vector(uint32_t target, const void* source, bool wanted) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target), "l"(source),
               "r"(wanted ? 16 : 0)
               : "memory");
}

// Move four 8x8 matrices of 16-bit elements. Lane l gives the address of row l % 8 of matrix l / 8, and
// its word i holds elements 2 * (l % 4) and the next of row l / 4 of matrix i.
__device__ __forceinline__ void load_matrices(uint32_t (&words)[4], uint32_t source) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(source)
               : "memory");
}

__device__ __forceinline__ void store_matrices(uint32_t target, const uint32_t (&words)[4]) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(target),
               "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
               : "memory");
}

}  // namespace truewarp::hopper
