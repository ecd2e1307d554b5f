#include "definition.cuh"

namespace truewarp::gguf {

template bool on_hopper<IQ1_S>(const Call&);
template bool on_hopper<IQ1_M>(const Call&);
template bool on_hopper<IQ2_XXS>(const Call&);
template bool on_hopper<IQ2_XS>(const Call&);
template bool on_hopper<IQ2_S>(const Call&);
template bool on_hopper<IQ3_XXS>(const Call&);
template bool on_hopper<IQ3_S>(const Call&);
template bool on_hopper<IQ4_NL>(const Call&);
template bool on_hopper<IQ4_XS>(const Call&);

}  // namespace truewarp::gguf
