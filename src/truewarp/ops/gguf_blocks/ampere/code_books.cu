#include "definition.cuh"

namespace truewarp::gguf {

template bool portably<IQ1_S>(const Call&);
template bool portably<IQ1_M>(const Call&);
template bool portably<IQ2_XXS>(const Call&);
template bool portably<IQ2_XS>(const Call&);
template bool portably<IQ2_S>(const Call&);
template bool portably<IQ3_XXS>(const Call&);
template bool portably<IQ3_S>(const Call&);
template bool portably<IQ4_NL>(const Call&);
template bool portably<IQ4_XS>(const Call&);

}  // namespace truewarp::gguf
