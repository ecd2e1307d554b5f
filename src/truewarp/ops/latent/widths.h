// A token's row of the cache: the latent, which is both key and value, and then the rotary key.
#pragma once

namespace truewarp {

constexpr int kLatentWidth = 512, kRotaryWidth = 64, kCacheWidth = kLatentWidth + kRotaryWidth;

}  // namespace truewarp
