// How the row-wise kernels divide their work: a team of neighbouring threads to each item, and a few packs
// of it to each member.
#pragma once

#include "truewarp/cuda/launch.cuh"
#include "truewarp/cuda/shares.cuh"

namespace truewarp {

constexpr int kTeamBlockThreads = 128;

class Teams {
 public:
  Teams() = default;

  // `size` is a power of two.
  Teams(int64_t count, int size) : count_(count), size_bits_(__builtin_ctz(size)) {
    if (count > INT32_MAX) TVM_FFI_THROW(ValueError) << "too many rows for one launch: " << count;
  }

  TW_INLINE int size() const { return 1 << size_bits_; }
  int block_threads() const { return std::max(size(), kTeamBlockThreads); }
  uint32_t blocks(int threads) const { return ceil_div(count_, threads / size()); }

  __device__ int member() const { return threadIdx.x & (size() - 1); }
  __device__ uint32_t index(uint32_t block = blockIdx.x) const {
    return block * (blockDim.x >> size_bits_) + (threadIdx.x >> size_bits_);
  }
  // The last block may have teams to spare.
  __device__ bool has(uint32_t index) const { return index < count_; }

 private:
  uint32_t count_ = 0;
  int size_bits_ = 0;
};

// A thread takes `kUnits` packs or heads, with shares that are `kWhole` or not. It never changes the bits.
template <int kUnitsEach, bool kWholeShares>
struct Schedule {
  static constexpr int kUnits = kUnitsEach;
  static constexpr bool kWhole = kWholeShares;
};

// Calls `body` with the schedule for `units` in all. A small grid ends soonest with one to a thread, and a
// large one needs `kBulkUnits` to keep enough bytes in flight.
template <int kBulkUnits, typename Body>
void switch_schedule(bool whole, int64_t units, Body&& body) {
  if (!whole) return body(Schedule<1, false>{});
  units <= kSmallGridThreads ? body(Schedule<1, true>{}) : body(Schedule<kBulkUnits, true>{});
}

template <typename Work>
struct SharedOut {
  Teams teams;
  Divisor teams_per_row;
  Work work;
};

template <int kPacks, bool kWhole, typename Work>
__global__ void __launch_bounds__(kTeamBlockThreads)
    each_share(const __grid_constant__ SharedOut<Work> grid) {
  admit_next_kernel();
  const uint32_t team = grid.teams.index();
  if (!grid.teams.has(team)) return;
  const typename Share<kPacks, kWhole>::Column piece = team % grid.teams_per_row;
  const int stride = grid.teams.size() * kPackSize;
  const Share<kPacks, kWhole> share{piece * kPacks * stride + grid.teams.member() * kPackSize, stride};
  grid.work(team / grid.teams_per_row, share);
}

// Calls `work(row, share)` on shares that cover a `rows` by `width` array, and may reach past its width. It
// is `work` that calls `await_inputs`.
template <int kPacks, bool kWhole, typename Work>
void launch_shares(Tensor tensor, int64_t rows, int64_t width, const Work& work) {
  const int64_t shares = ceil_div(width, kPacks * kPackSize);
  const int size = power_of_two_for(shares, kTeamBlockThreads);
  const uint32_t teams_per_row = ceil_div(shares, size);
  const Teams teams(rows * teams_per_row, size);
  launch(each_share<kPacks, kWhole, Work>, tensor, teams.blocks(kTeamBlockThreads), kTeamBlockThreads,
         SharedOut<Work>{teams, Divisor(teams_per_row), work});
}

// The same with the schedule that suits the array.
template <int kBulkPacks, typename Work>
void launch_each_share(Tensor tensor, int64_t rows, int64_t width, bool whole, const Work& work) {
  switch_schedule<kBulkPacks>(whole, rows * ceil_div(width, kPackSize), [&](auto schedule) {
    launch_shares<decltype(schedule)::kUnits, decltype(schedule)::kWhole>(tensor, rows, width, work);
  });
}

}  // namespace truewarp
