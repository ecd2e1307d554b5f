// The recurrent form of both linear attentions. No row of a state depends on another, so each is held in the
// registers of half a warp for all of a request's tokens. Prefill and decode are this one loop.
#include "slices.cuh"
#include "truewarp/cuda/launch.cuh"

namespace truewarp::linear_attention {
namespace {

constexpr int kThreads = 128, kRows = 4, kRowsPerBlock = kThreads / kLanesPerRow * kRows;
// How far ahead of its own state a block prefetches one. From some 10 MiB on, the cache loses what came
// early.
constexpr int64_t kBytesAhead = 2 << 20;
constexpr float kNormEps = 1e-6f;

__device__ __forceinline__ int row_in_block() { return threadIdx.x / kLanesPerRow * kRows; }

// A tensor of [tokens or slots, heads, rows, columns] that may lack some of those dimensions.
template <typename T>
struct Strided {
  T* data = nullptr;
  int64_t outer = 0, head = 0, row = 0, column = 0;

  // The same from one head, row and column on. A thread finds these before it waits for its inputs.
  __device__ Strided from(int64_t first_head, int first_row, int first_column) const {
    T* first = data + first_head * head + first_row * row + first_column * column;
    compute_now(first);
    return {first, outer, head, row, column};
  }

  __device__ T* at(int64_t index, int in_row = 0) const { return data + index * outer + in_row * row; }
};

template <typename T>
struct Operands {
  Strided<T> q, k, v, beta, out;
  Strided<float> log_decay, states;

  // A thread's own part, in a block whose rows begin at `first_row`. Of the output it has one row.
  __device__ Operands from(uint32_t head, uint32_t key_head, int first_row) const {
    const int row = first_row + row_in_block(), column = first_column();
    return {q.from(key_head, 0, column),
            k.from(key_head, 0, column),
            v.from(head, row, 0),
            beta.from(head, 0, 0),
            out.from(head, first_row + threadIdx.x % kRowsPerBlock, 0),
            log_decay.from(head, 0, 0),
            states.from(head, row, column)};
  }
};

template <typename T>
struct Problem {
  Operands<T> operands;
  int64_t tokens;
  uint64_t slot_count;
  uint32_t requests, requests_ahead;
  float scale;
  bool normalize, is_delta_rule;
  Divisor blocks_per_head, heads, heads_per_key;
  Indices slots, cu_seqlens;
};

// What a lane needs of one token, as it is stored, so that nothing waits for the loads before its turn.
template <typename T, int kDim>
struct Token {
  Slice<T, kDim> q, k;
  T v[kRows], beta;
  float log_decay;

  template <bool kAligned>
  __device__ void load(const Operands<T>& own, int64_t token, bool is_delta_rule) {
    k.template load<kAligned>(own.k.at(token), own.k.column);
    q.template load<kAligned>(own.q.at(token), own.q.column);
    log_decay = *own.log_decay.at(token);
    if (is_delta_rule) beta = *own.beta.at(token);
#pragma unroll
    for (int row = 0; row < kRows; ++row) v[row] = *own.v.at(token, row);
  }
};

// Updates the rows, and gives lane r what row r reads. The norms scale the sums, not each element of q and k.
template <typename T, int kDim>
__device__ __forceinline__ float advance(const Problem<T>& problem, const Token<T, kDim>& token,
                                         Slice<float, kDim> (&state)[kRows]) {
  constexpr int kSize = Slice<T, kDim>::kSize;
  const float decay = expf(token.log_decay);
  float q_scale = problem.scale, k_scale = 1.0f, written[kRows], read = 0.0f;
  if (problem.normalize) {
    const float q_squares = dot(token.q, token.q), k_squares = dot(token.k, token.k);
    q_scale *= rsqrtf(q_squares + kNormEps);
    k_scale = rsqrtf(k_squares + kNormEps);
  }
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
    written[row] = static_cast<float>(token.v[row]);
#pragma unroll
    for (int i = 0; i < kSize; ++i) state[row].set(i, state[row][i] * decay);
  }
  if (problem.is_delta_rule) {
    const float strength = static_cast<float>(token.beta) * k_scale;
#pragma unroll
    for (int row = 0; row < kRows; ++row)
      written[row] = fmaf(-k_scale, dot(state[row], token.k), written[row]) * strength;
  }
#pragma unroll
  for (int row = 0; row < kRows; ++row) {
#pragma unroll
    for (int i = 0; i < kSize; ++i) state[row].set(i, fmaf(written[row], token.k[i], state[row][i]));
    const float sum = dot(state[row], token.q);
    read = threadIdx.x % kLanesPerRow == row ? sum : read;
  }
  return read * q_scale;
}

// Stores what the block's rows read from one warp, as whole sectors, which spares the cache a read of each.
template <typename T>
__device__ __forceinline__ void store_reads(const Strided<T>& out, int64_t token, float read) {
  // With two buffers, one barrier a token is enough.
  __shared__ float reads[2][kRowsPerBlock];
  if (threadIdx.x % kLanesPerRow < kRows)
    reads[token % 2][row_in_block() + threadIdx.x % kLanesPerRow] = read;
  __syncthreads();
  if (threadIdx.x < kRowsPerBlock) *out.at(token) = static_cast<T>(reads[token % 2][threadIdx.x]);
}

template <typename T, int kDim, bool kAligned>
__global__ void __launch_bounds__(kThreads, 4) recurrent_kernel(const __grid_constant__ Problem<T> problem) {
  const uint32_t matrix = blockIdx.x / problem.blocks_per_head;
  const uint32_t request = matrix / problem.heads, head = matrix % problem.heads;
  const uint32_t later = request + problem.requests_ahead;
  const int first_row = blockIdx.x % problem.blocks_per_head * kRowsPerBlock;
  const Operands<T> own = problem.operands.from(head, head / problem.heads_per_key, first_row);
  const StoredIndex stored[] = {{problem.slots, request},
                                {problem.cu_seqlens, request},
                                {problem.cu_seqlens, request + 1},
                                {problem.slots, later < problem.requests ? later : request}};

  scheduling_fence();
  await_inputs();
  const LoadedIndex loaded[] = {stored[0].load(), stored[1].load(), stored[2].load(), stored[3].load()};
  // Any earlier, and several kernels' blocks would pile up unevenly on the multiprocessors.
  admit_next_kernel();
  scheduling_fence();
  const uint64_t slot = loaded[0].value(), later_slot = loaded[3].value();
  const int64_t start = clamp(loaded[1].value(), 0, problem.tokens);
  const int64_t end = clamp(loaded[2].value(), start, problem.tokens);
  if (start == end || slot >= problem.slot_count) {
#pragma unroll 1
    for (int64_t token = start; token < end && threadIdx.x < kRowsPerBlock; ++token)
      *own.out.at(token) = static_cast<T>(0.0f);
    return;
  }

  Slice<float, kDim> state[kRows];
  Token<T, kDim> next;
  next.template load<kAligned>(own, start, problem.is_delta_rule);
#pragma unroll
  for (int row = 0; row < kRows; ++row)
    state[row].template load<kAligned>(own.states.at(slot, row), own.states.column);
  // This wins back the bandwidth that slots out of order would cost. Each lane takes one sector of a row.
  if (kAligned && later_slot != slot && later_slot < problem.slot_count && 2 * first_column() < kDim) {
#pragma unroll
    for (int row = 0; row < kRows; ++row) prefetch_sector(own.states.at(later_slot, row) + first_column());
  }
#pragma unroll 1
  for (int64_t token = start; token < end; ++token) {
    const Token<T, kDim> current = next;
    if (token + 1 < end) next.template load<kAligned>(own, token + 1, problem.is_delta_rule);
    store_reads(own.out, token, advance(problem, current, state));
  }
#pragma unroll
  for (int row = 0; row < kRows; ++row)
    state[row].template store<kAligned>(own.states.at(slot, row), own.states.column);
}

template <typename T>
Operands<T> describe(Tensor q, Tensor k, Tensor v, Tensor log_decay, MaybeTensor beta, Tensor out,
                     Tensor states) {
  const auto typed = [](Tensor x) { return static_cast<T*>(x.data_ptr()); };
  const auto floats = [](Tensor x) { return static_cast<float*>(x.data_ptr()); };
  const auto keys = [&](Tensor x) { return Strided<T>{typed(x), x.stride(0), x.stride(1), 0, x.stride(2)}; };
  const auto values = [&](Tensor x) { return Strided<T>{typed(x), x.stride(0), x.stride(1), x.stride(2)}; };
  const auto gates = [&](Tensor x) { return Strided<T>{typed(x), x.stride(0), x.stride(1)}; };
  return {keys(q),
          keys(k),
          values(v),
          beta.has_value() ? gates(beta.value()) : Strided<T>{},
          values(out),
          {floats(log_decay), log_decay.ndim() == 2 ? log_decay.stride(0) : 0, log_decay.stride(-1)},
          {floats(states), states.stride(0), states.stride(1), states.stride(2), states.stride(3)}};
}

void recurrent_linear_attention(Tensor q, Tensor k, Tensor v, Tensor log_decay, MaybeTensor beta,
                                Tensor slots, Tensor cu_seqlens, bool normalize, double scale, Tensor out,
                                Tensor states) {
  const int64_t heads = v.size(1), blocks_per_head = v.size(2) / kRowsPerBlock;
  const int64_t blocks = slots.size(0) * heads * blocks_per_head;
  const int64_t state_bytes = heads * v.size(2) * q.size(2) * sizeof(float);
  const uint32_t requests_ahead = state_bytes > 2 * kBytesAhead ? 0 : ceil_div(kBytesAhead, state_bytes);
  if (blocks > INT32_MAX) TVM_FFI_THROW(ValueError) << "slots has too many requests for one call";
  switch_float(q, [&](auto element) {
    using T = decltype(element);
    const Problem<T> problem{describe<T>(q, k, v, log_decay, beta, out, states),
                             q.size(0),
                             static_cast<uint64_t>(states.size(0)),
                             static_cast<uint32_t>(slots.size(0)),
                             requests_ahead,
                             static_cast<float>(scale),
                             normalize,
                             beta.has_value(),
                             Divisor(blocks_per_head),
                             Divisor(heads),
                             Divisor(heads / q.size(1)),
                             Indices(slots),
                             Indices(cu_seqlens)};
    const bool aligned = in_whole_packs(RowArray<T, 2>(q), RowArray<T, 2>(k), RowArray<float, 3>(states));
    switch_flag(aligned, [&](auto flag) {
      constexpr bool kAligned = decltype(flag)::value;
      const auto kernel =
          q.size(2) == 64 ? recurrent_kernel<T, 64, kAligned> : recurrent_kernel<T, 128, kAligned>;
      launch(kernel, q, blocks, kThreads, problem);
    });
  });
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(recurrent_linear_attention, recurrent_linear_attention);

}  // namespace truewarp::linear_attention
