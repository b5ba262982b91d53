// The CRC-32 of zlib and of zip files.
#pragma once

#include <cstdint>
#include <string_view>

namespace ane_llama {

// `crc` is that of the bytes before these.
uint32_t crc32_of(std::string_view bytes, uint32_t crc = 0);

}  // namespace ane_llama
