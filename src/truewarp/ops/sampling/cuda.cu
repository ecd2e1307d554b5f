// Two kernels. `survey` reads every logit once and sums up each group of tokens. In `choose`, a block takes a
// row and reads again only the groups that can matter to its filters and its draw.
#include "nucleus.cuh"
#include "select.cuh"
#include "shortlist.cuh"

namespace truewarp {
namespace {

constexpr int kSurveyThreads = 128;
constexpr int kSurveyResidents = 4;  // Blocks on a multiprocessor at once.
constexpr int kSurveyGroups = kSurveyThreads / kSurveyLanes;

// What `survey` leaves for `choose`.
struct Findings {
  Request* requests;
  Group* groups;
  int groups_per_row;

  __device__ Group* groups_of(int64_t row) const { return groups + row * groups_per_row; }
};

template <typename T>
struct SurveyArguments {
  Rows<T> logits;
  Settings settings;
  Findings findings;
};

struct ChoiceArguments {
  Findings findings;
  Elements<int64_t> out;
  Rows<float> probs;
};

template <typename T>
__global__ void __launch_bounds__(kSurveyThreads, kSurveyResidents)
    survey(const __grid_constant__ SurveyArguments<T> arguments) {
  admit_next_kernel();
  const auto& [all_logits, settings, findings] = arguments;
  const int64_t row = blockIdx.x;
  const int own = threadIdx.x / kSurveyLanes, stride = gridDim.y * kSurveyGroups;
  int first = blockIdx.y * kSurveyGroups;
  const Row<T> logits = all_logits[row];
  const StoredSettings stored(settings, row);
  await_inputs();
  GroupShare<T> share(logits, first + own);
  const Request request = stored.request(logits);
  if (blockIdx.y == 0 && threadIdx.x == 0) findings.requests[row] = request;
  for (; first < findings.groups_per_row; first += stride) {
    const GroupShare<T> next(logits, first + stride + own);  // Its loads overlap the arithmetic.
    const Group group = share.summarize(request);
    const bool writes = threadIdx.x % kSurveyLanes == 0 && first + own < findings.groups_per_row;
    if (writes) findings.groups_of(row)[first + own] = group;
    share = next;
  }
}

__global__ void __launch_bounds__(kSamplerThreads, 1)
    choose(const __grid_constant__ ChoiceArguments arguments) {
  admit_next_kernel();
  const Findings& findings = arguments.findings;
  const int64_t row = Cluster::index();
  const bool leads = Cluster::rank() == 0;
  int64_t* const out = &arguments.out[row];
  const auto answer = [&](int token) {
    if (leads && threadIdx.x == 0) *out = token;
  };
  Cluster::sync();  // All its blocks have now started.
  await_inputs();
  __shared__ Request request;
  if (threadIdx.x == kSamplerThreads - 1) request = findings.requests[row];
  const Candidates candidates(request, findings.groups_of(row), findings.groups_per_row);

  const Filters& filters = request.filters;
  const bool draws = !filters.best_only && !candidates.is_empty();

  // The shortcuts find the token without the exact cut, which probabilities need.
  if (draws && request.is_top_p_alone() && !arguments.probs) {
    if (const int token = Nucleus(candidates).draw_inside(); token != kUndecided) return answer(token);
  }
  if (!leads) return;
  const uint64_t floor = draws && filters.top_k > 0 ? top_k_floor(candidates) : kLowestKey;
  if (draws && filters.top_k > 0 && !arguments.probs) {
    if (const int token = draw_from_shortlist(candidates, floor); token != kUndecided) return answer(token);
  }

  Kept kept{candidates, kLowestKey};
  if (candidates.is_empty()) {
    answer(-1);
  } else if (filters.best_only) {
    kept.cut = candidates.key(candidates.best());
    answer(id_of(candidates.best()));
  } else {
    __shared__ Selector::Shared shared;
    Selector selector(candidates, shared);
    if (filters.top_k > 0) kept.cut = selector.top_k_cut(floor, filters.top_k);
    if (filters.top_p < 1) kept.cut = selector.top_p_cut(kept.cut, filters.top_p);
    answer(draw(kept));
  }
  if (arguments.probs) write_probs(kept, arguments.probs[row]);
}

// Few rows fill the device once. Many are cut into enough parts that the last blocks to start end soon.
int survey_blocks_per_row(Tensor logits, int groups_per_row) {
  const int64_t room = kSurveyResidents * multiprocessors(logits) / logits.size(0);
  return std::min(std::max<int64_t>(room, 8), ceil_div(groups_per_row, kSurveyGroups));
}

// Only top-p alone can keep several blocks busy with a row. It gets as many as fit on the device at once.
int choice_blocks_per_row(Tensor logits) {
  const int64_t room = multiprocessors(logits) / logits.size(0);
  int blocks = largest_cluster(choose, logits);
  while (blocks > 1 && blocks > room) blocks /= 2;
  return blocks;
}

void sample(Tensor logits, NumberOrTensor seeds, NumberOrTensor positions, NumberOrTensor temperature,
            NumberOrTensor top_k, NumberOrTensor top_p, NumberOrTensor min_p, Tensor out, MaybeTensor probs) {
  const Settings settings{Indices(seeds), Indices(positions),   PerRow<float>(temperature),
                          Indices(top_k), PerRow<float>(top_p), PerRow<float>(min_p)};
  const int64_t rows = logits.size(0);
  const int groups_per_row = ceil_div(logits.size(1), kGroupSize);
  if (rows == 0) return;

  // The framework's allocator lends this memory again only to work that comes later in the stream.
  const int64_t bytes = rows * (groups_per_row * sizeof(Group) + sizeof(Request));
  const auto scratch =
      tvm::ffi::Tensor::FromEnvAlloc(TVMFFIEnvTensorAlloc, {bytes}, {kDLUInt, 8, 1}, logits.device());
  auto* const groups = static_cast<Group*>(scratch.data_ptr());
  const Findings findings{reinterpret_cast<Request*>(groups + rows * groups_per_row), groups, groups_per_row};

  switch_float(logits, [&](auto element) {
    using T = decltype(element);
    const dim3 blocks(rows, survey_blocks_per_row(logits, groups_per_row));
    launch(survey<T>, logits, blocks, kSurveyThreads,
           SurveyArguments<T>{Rows<T>(logits), settings, findings});
  });
  const int cluster = choice_blocks_per_row(logits);
  const ChoiceArguments arguments{findings, Elements<int64_t>(out), Rows<float>(probs)};
  launch(choose, logits, rows * cluster, kSamplerThreads, arguments, Candidates::shared_bytes(groups_per_row),
         cluster);
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(sample, sample);

}  // namespace truewarp
