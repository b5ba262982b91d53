// Opening a file is mostly this, so it uses the CPU's own instructions where it can.
#include "file/crc32.h"

#include <array>
#include <cstring>

#if defined(__ARM_FEATURE_CRC32)
#include <arm_acle.h>
#elif defined(__x86_64__)
#include <wmmintrin.h>
#endif

namespace ane_llama {
namespace {

constexpr std::array<uint32_t, 256> crc_table() {
  constexpr uint32_t kPolynomial = 0xEDB88320;
  std::array<uint32_t, 256> table{};
  for (uint32_t byte = 0; byte < table.size(); ++byte) {
    uint32_t remainder = byte;
    for (int bit = 0; bit < 8; ++bit) remainder = remainder >> 1U ^ (remainder & 1U) * kPolynomial;
    table[byte] = remainder;
  }
  return table;
}

uint32_t crc_by_table(std::string_view bytes, uint32_t state) {
  static constexpr std::array<uint32_t, 256> kTable = crc_table();
  for (const char byte : bytes) state = kTable[static_cast<uint8_t>(state ^ byte)] ^ state >> 8U;
  return state;
}

// `crc_of_blocks` takes what it can off the front of the bytes.
#if defined(__ARM_FEATURE_CRC32)

uint32_t crc_of_blocks(std::string_view& bytes, uint32_t state) {
  for (uint64_t word = 0; bytes.size() >= sizeof(word); bytes.remove_prefix(sizeof(word))) {
    std::memcpy(&word, bytes.data(), sizeof(word));
    state = __crc32d(state, word);
  }
  return state;
}

#elif defined(__x86_64__)

// Each of a block's four lanes is multiplied forward into the next block, which leaves the
// remainder as it is. The table then finishes the last block.
__attribute__((target("pclmul"))) uint32_t crc_of_blocks(std::string_view& bytes, uint32_t state) {
  constexpr size_t kLanes = 4;
  constexpr size_t kBlock = kLanes * sizeof(__m128i);
  const bool can_multiply = __builtin_cpu_supports("pclmul");
  if (bytes.size() < kBlock || !can_multiply) return state;
  const __m128i powers = _mm_set_epi64x(0x1C6E41596, 0x154442BD4);  // x^480 and x^544, reduced
  __m128i lanes[kLanes];
  std::memcpy(lanes, bytes.data(), kBlock);
  lanes[0] = _mm_xor_si128(lanes[0], _mm_cvtsi32_si128(static_cast<int>(state)));
  for (bytes.remove_prefix(kBlock); bytes.size() >= kBlock; bytes.remove_prefix(kBlock)) {
    const auto* next = reinterpret_cast<const __m128i*>(bytes.data());
    for (__m128i& lane : lanes) {
      const __m128i low = _mm_clmulepi64_si128(lane, powers, 0x00);
      const __m128i high = _mm_clmulepi64_si128(lane, powers, 0x11);
      lane = _mm_xor_si128(_mm_xor_si128(low, high), _mm_loadu_si128(next++));
    }
  }
  return crc_by_table({reinterpret_cast<const char*>(lanes), kBlock}, 0);
}

#else

uint32_t crc_of_blocks(std::string_view& /*bytes*/, uint32_t state) { return state; }

#endif

}  // namespace

uint32_t crc32_of(std::string_view bytes, uint32_t crc) {
  const uint32_t state = crc_of_blocks(bytes, ~crc);
  return ~crc_by_table(bytes, state);
}

}  // namespace ane_llama
