// Turns what each query has chosen into a page table of its own, so that attention can treat it as a request.
// A page of that table is a run of keys that lies within one chosen block and within one page of the cache.
#include "scan.cuh"
#include "truewarp/cuda/launch.cuh"

namespace truewarp::selection {
namespace {

struct Arguments {
  Indices chosen, query_offsets, key_lengths, page_table;
  int tokens, heads, choices, requests, table_width, last_page, page_size, block, run;
  int page_step, run_step, head_step;
  bool causal;
  int32_t *pages, *lengths, *offsets;
};

struct Owner {
  int request, keys_seen;
};

// A token of no request sees no key.
__device__ __forceinline__ Owner owner_of(const Arguments& arguments, int token) {
  __shared__ unsigned long long found;
  if (threadIdx.x == 0) found = 0;
  __syncthreads();
  const int64_t capacity = int64_t{arguments.table_width} * arguments.page_size;
  for (int request = threadIdx.x; request < arguments.requests; request += blockDim.x) {
    const int64_t start = arguments.query_offsets[request],
                  end = clamp(arguments.query_offsets[request + 1], 0, arguments.tokens),
                  keys = clamp(arguments.key_lengths[request], 0, capacity);
    const unsigned long long seen = clamp(keys - (arguments.causal ? end - 1 - token : 0), 0, keys);
    // Only wild offsets give a token two owners.
    if (start <= token && token < end)
      atomicMax(&found, static_cast<unsigned long long>(request) << 32 | seen);
  }
  __syncthreads();
  return {static_cast<int>(found >> 32), static_cast<int>(found)};
}

// A block takes one list of choices.
__global__ void __launch_bounds__(kMaxThreads) list_pages(const __grid_constant__ Arguments arguments) {
  admit_next_kernel();
  const int64_t list = blockIdx.x;
  const int head = blockIdx.x % arguments.heads, block = arguments.block, block_runs = block / arguments.run;
  const auto choice = [&](int index) {
    return index < arguments.choices ? arguments.chosen[list * arguments.choices + index] : -1;
  };
  await_inputs();
  int64_t own = choice(threadIdx.x);
  const Owner owner = owner_of(arguments, blockIdx.x / arguments.heads);
  const int whole_blocks = owner.keys_seen / block, rest = owner.keys_seen % block;
  int32_t* const pages = arguments.pages + list * arguments.choices * block_runs;
  const auto list_run = [&](int place, uint32_t key) {
    const int page = clamp(
        arguments.page_table[int64_t{owner.request} * arguments.table_width + key / arguments.page_size], 0,
        arguments.last_page);
    pages[place] = page * arguments.page_step +
                   key % arguments.page_size / arguments.run * arguments.run_step +
                   head * arguments.head_step;
  };

  __shared__ int kept[kMaxThreads];
  int listed = 0;
  bool has_rest = false;
  for (int first = 0; first < arguments.choices; first += blockDim.x) {
    const int64_t next = choice(first + blockDim.x + threadIdx.x);
    const bool is_whole = own >= 0 && own < whole_blocks;
    const Prefix<int> prefix = block_prefix<int>(is_whole);
    if (is_whole) kept[prefix.before] = own;
    has_rest |= __syncthreads_or(own == whole_blocks);
    for (int index = threadIdx.x; index < prefix.total * block_runs; index += blockDim.x)
      list_run(listed * block_runs + index,
               kept[index / block_runs] * block + index % block_runs * arguments.run);
    listed += prefix.total;
    own = next;
  }
  // Only a request's last page may be short, so the block that the query sees in part comes last.
  const int last_keys = has_rest ? rest : 0;
  for (int index = threadIdx.x; index * arguments.run < last_keys; index += blockDim.x)
    list_run(listed * block_runs + index, whole_blocks * block + index * arguments.run);
  if (threadIdx.x == 0) {
    arguments.lengths[list] = listed * block + last_keys;
    arguments.offsets[list + 1] = list + 1;
    if (list == 0) arguments.offsets[0] = 0;
  }
}

// The outputs are contiguous. Entries of `pages` past a list's length are left as they are.
void chosen_pages(Tensor chosen, Tensor cu_seqlens_q, Tensor kv_lengths, Tensor page_table, int block,
                  bool causal, int cache_pages, int page_size, int run, int page_step, int run_step,
                  int head_step, Tensor pages, Tensor lengths, Tensor offsets) {
  const auto size = [](Tensor tensor, int dimension) { return static_cast<int>(tensor.size(dimension)); };
  const auto data = [](Tensor tensor) { return static_cast<int32_t*>(tensor.data_ptr()); };
  const Arguments arguments{Indices(chosen),
                            Indices(cu_seqlens_q),
                            Indices(kv_lengths),
                            Indices(page_table),
                            size(chosen, 0),
                            size(chosen, 1),
                            size(chosen, 2),
                            size(kv_lengths, 0),
                            size(page_table, 1),
                            cache_pages - 1,
                            page_size,
                            block,
                            run,
                            page_step,
                            run_step,
                            head_step,
                            causal,
                            data(pages),
                            data(lengths),
                            data(offsets)};
  const int most = lengths.size(0) > multiprocessors(chosen) ? 256 : kMaxThreads;
  launch(list_pages, chosen, lengths.size(0), std::max(power_of_two_for(pages.size(1), most), 2 * kWarpSize),
         arguments);
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(chosen_pages, chosen_pages);

}  // namespace truewarp::selection
