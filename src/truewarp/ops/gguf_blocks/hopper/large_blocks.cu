#include "definition.cuh"

namespace truewarp::gguf {

template bool on_hopper<Q2_K>(const Call&);
template bool on_hopper<Q3_K>(const Call&);
template bool on_hopper<Q4_K>(const Call&);
template bool on_hopper<Q5_K>(const Call&);
template bool on_hopper<Q6_K>(const Call&);

}  // namespace truewarp::gguf
