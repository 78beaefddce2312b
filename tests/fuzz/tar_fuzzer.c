/* A libFuzzer target for the reader of tar headers. run.py builds it. */
#include "../../shardaudio/audio/kernel/tar.h"
#include "require.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    tar_header header;
    if (size >= TAR_BLOCK && tar_read_header(data + size - TAR_BLOCK, size % 2, &header)) {
        REQUIRE(header.size >= 0 && header.size < 1LL << 36);
        REQUIRE(header.path_length <= sizeof header.path);
        REQUIRE(!memchr(header.path, 0, header.path_length));
    }
    return 0;
}
