#include "definition.cuh"

namespace truewarp::gguf {

template bool on_hopper<Q4_0>(const Call&);
template bool on_hopper<Q4_1>(const Call&);
template bool on_hopper<Q5_0>(const Call&);
template bool on_hopper<Q5_1>(const Call&);
template bool on_hopper<Q8_0>(const Call&);

}  // namespace truewarp::gguf
