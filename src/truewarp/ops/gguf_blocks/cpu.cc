// Decodes rows of GGUF blocks, 16 columns at a time.
#include "formats.h"
#include "truewarp/cpu/memory.h"
#include "truewarp/cpu/threads.h"

namespace truewarp::gguf {
namespace {

using Bytes = uint8_t __attribute__((vector_size(kPartColumns)));

// The reader of codes.h that takes all of a part's columns.
struct WholeReader {
  using Word = uint32_t __attribute__((vector_size(kPartColumns)));

  const uint8_t* block;
  const uint8_t* book;

  TW_INLINE uint32_t byte(int offset) const { return block[offset]; }
  TW_INLINE uint32_t pair(int offset) const { return read<uint16_t>(block + offset); }
  TW_INLINE Word columns(int offset) const { return read<Word>(block + offset); }

  static TW_INLINE float half(uint32_t bits) {
    const HalfWords copies = HalfWords{} + static_cast<uint16_t>(bits);
    return load(reinterpret_cast<const Float16*>(&copies))[0];
  }

  // The product puts four copies of a nibble seven bits apart, and so one of its bits at each byte's foot.
  static TW_INLINE Word bits(uint32_t mask) {
    return ((Word{} + mask) >> Word{0, 4, 8, 12} & 15) * 0x00204081u & in_each_byte(1);
  }

  template <int kWidth, typename Index>
  TW_INLINE Word entries(Index index) const {
    const auto four = [&](int column) {
      return read<uint32_t>(book + index(column / kWidth) * kWidth + column % kWidth);
    };
    return Word{four(0), four(4), four(8), four(12)};
  }

  TW_INLINE Word levels(Word indices) const {
#if defined(__clang__)
    Bytes found = bits_as<Bytes>(indices);
    for (int column = 0; column < kPartColumns; ++column) found[column] = book[found[column]];
    return bits_as<Word>(found);
#else
    return bits_as<Word>(__builtin_shuffle(read<Bytes>(book), bits_as<Bytes>(indices)));
#endif
  }
};

constexpr int kMaxBlockColumns = 256;

template <typename Format>
void decode_block(WholeReader block, float* __restrict__ weights) {
  for (int part = 0; part < Format::kParts; ++part) {
    const auto [word, scale, offset] = Format::decode(block, part);
    uint8_t codes[kPartColumns];
    write(codes, word);
    // Left as a loop, this is widened by the target's own instructions. Unrolled, it goes a byte at a time.
    _Pragma("GCC unroll 1") for (int column = 0; column < kPartColumns; ++column) {
      const float product = scale * (codes[column] - Format::kZero);
      weights[part * kPartColumns + column] = Format::kZero ? product : product + offset;
    }
  }
}

void decode(Tensor values, tvm::ffi::String format, MaybeTensor book, MaybeTensor tokens, Tensor out) {
  void (*decode_one)(WholeReader, float*) = nullptr;
  int columns = 0, bytes = 0;
  switch_format(format, [&](auto known) {
    decode_one = decode_block<decltype(known)>;
    columns = known.kColumns;
    bytes = known.kBytes;
  });
  const Rows<const uint8_t> table(values);
  const Indices ids = tokens.has_value() ? Indices(tokens.value()) : Indices();
  const uint8_t* entries = bytes_of(book);
  switch_float(out, [&](auto element) {
    const Rows<decltype(element)> rows(out);
    parallel_for(rows.count(), rows.width(), [&](int64_t row) {
      const int64_t id = tokens.has_value() ? ids[row] : row;
      const uint8_t* block = id >= 0 && id < table.count() ? table[id].data : nullptr;
      const auto target = rows[row];
      alignas(kCacheLine) float weights[kMaxBlockColumns] = {};
      for (int64_t first = 0; first < target.width; first += columns) {
        if (block) decode_one({std::exchange(block, block + bytes), entries}, weights);
        for (int column = 0; column < columns; column += kLanes)
          store(target, first + column, load(weights + column));
      }
    });
  });
}

}  // namespace

TVM_FFI_DLL_EXPORT_TYPED_FUNC(gguf_decode, decode);

}  // namespace truewarp::gguf
