#include "definition.cuh"

namespace truewarp::gguf {

template bool portably<Q4_0>(const Call&);
template bool portably<Q4_1>(const Call&);
template bool portably<Q5_0>(const Call&);
template bool portably<Q5_1>(const Call&);
template bool portably<Q8_0>(const Call&);
template bool portably<Q2_K>(const Call&);
template bool portably<Q3_K>(const Call&);
template bool portably<Q4_K>(const Call&);
template bool portably<Q5_K>(const Call&);
template bool portably<Q6_K>(const Call&);

}  // namespace truewarp::gguf
