/* The PTX in a fatbin. NVIDIA does not document the format; this is what nvcc 12 and 13 write. */
#include <cstring>

#include "tests/cuda/ptx/module.h"

namespace ptx {

namespace {

constexpr uint32_t FATBIN_MAGIC = 0xba55ed50;
constexpr uint16_t KIND_PTX = 1;

struct fatbin_header {
    uint32_t magic;
    uint16_t version, header_bytes;
    uint64_t payload_bytes;
};

struct entry_header {
    uint16_t kind, version;
    uint32_t header_bytes;
    uint64_t payload_bytes;
    uint32_t compressed_bytes, unused[2], architecture;
};

template <class HEADER> HEADER header_at(const char *place) {
    HEADER header;
    memcpy(&header, place, sizeof header);
    return header;
}

} // namespace

std::string_view ptx_in_fatbin(const void *fatbin, unsigned capability) {
    const char *place = static_cast<const char *>(fatbin);
    if (header_at<uint32_t>(place) != FATBIN_MAGIC)
        fault("the image is not a fatbin");
    fatbin_header whole = header_at<fatbin_header>(place);
    place += whole.header_bytes;

    std::map<uint32_t, std::string_view> texts;
    for (const char *end = place + whole.payload_bytes; place < end;) {
        entry_header entry = header_at<entry_header>(place);
        const char *payload = place + entry.header_bytes;
        if (entry.kind == KIND_PTX && !entry.compressed_bytes && entry.architecture <= capability)
            texts[entry.architecture] = {payload, strnlen(payload, entry.payload_bytes)};
        place = payload + entry.payload_bytes;
    }
    if (texts.empty())
        fault("the image has no uncompressed PTX for sm_", capability, "; give nvcc --no-compress");
    return texts.rbegin()->second;
}

} // namespace ptx
