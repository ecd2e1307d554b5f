// Addresses keys or values by page, slot and head, whatever the order of their strides.
#pragma once

#include "truewarp/tensors.h"

namespace truewarp {

// A cache of [pages, page_size, heads, dim], or packed [keys, heads, dim] as its one page.
template <typename T>
using Pages = RowArray<T, 3>;

}  // namespace truewarp
