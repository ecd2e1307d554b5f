// From a format's name to its decoder.
#pragma once

#include <tvm/ffi/string.h>

#include "book_formats.h"
#include "integer_formats.h"

namespace truewarp::gguf {

// Returns `body` of a value of the type of that name.
template <typename Body>
auto switch_format(const tvm::ffi::String& name, Body&& body) {
  if (name == "Q4_0") return body(Q4_0{});
  if (name == "Q4_1") return body(Q4_1{});
  if (name == "Q5_0") return body(Q5_0{});
  if (name == "Q5_1") return body(Q5_1{});
  if (name == "Q8_0") return body(Q8_0{});
  if (name == "Q2_K") return body(Q2_K{});
  if (name == "Q3_K") return body(Q3_K{});
  if (name == "Q4_K") return body(Q4_K{});
  if (name == "Q5_K") return body(Q5_K{});
  if (name == "Q6_K") return body(Q6_K{});
  if (name == "IQ1_S") return body(IQ1_S{});
  if (name == "IQ1_M") return body(IQ1_M{});
  if (name == "IQ2_XXS") return body(IQ2_XXS{});
  if (name == "IQ2_XS") return body(IQ2_XS{});
  if (name == "IQ2_S") return body(IQ2_S{});
  if (name == "IQ3_XXS") return body(IQ3_XXS{});
  if (name == "IQ3_S") return body(IQ3_S{});
  if (name == "IQ4_NL") return body(IQ4_NL{});
  if (name != "IQ4_XS") TVM_FFI_THROW(ValueError) << "no decoder for " << name;
  return body(IQ4_XS{});
}

inline const uint8_t* bytes_of(const MaybeTensor& book) {
  return book.has_value() ? static_cast<const uint8_t*>(book.value().data_ptr()) : nullptr;
}

}  // namespace truewarp::gguf
