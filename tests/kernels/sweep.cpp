// Runs the real kernel, through its launcher, against a byte-by-byte reference.
// Usage: sweep CORES. Every allocation is exactly as large as it must be, for the sanitizers.
#include <sys/mman.h>

#include <algorithm>
#include <cstring>
#include <random>
#include <vector>

#include "harness.h"

extern "C" int32_t lmcache_ascend_copy(aclrtStream, uint32_t, void*, const void*, uint64_t,
                                       uint64_t, uint32_t);

namespace {

using Bytes = std::vector<uint8_t>;

struct Plane {
    uint8_t* base;
    uint64_t width, stride, rows;
    uint64_t blockStride = rows * stride;
};

aclrtStream stream;
uint32_t cores;
std::mt19937_64 generator;
int checked = 0;

void Fill(uint8_t* memory, uint64_t bytes) {
    for (uint64_t at = 0; at < bytes; at += 8) {
        const uint64_t word = generator();
        std::memcpy(memory + at, &word, std::min<uint64_t>(8, bytes - at));
    }
}

uint64_t BlockBytes(const std::vector<Plane>& planes) {
    uint64_t bytes = 0;
    for (const Plane& plane : planes) bytes += plane.rows * plane.width;
    return bytes;
}

// Calls `visit` with each row's address and width, in packed order.
template <typename Visit>
void ForEachRow(const std::vector<Plane>& planes, const std::vector<uint64_t>& ids, Visit visit) {
    for (const uint64_t id : ids) {
        for (const Plane& plane : planes) {
            for (uint64_t row = 0; row < plane.rows; ++row) {
                visit(plane.base + id * plane.blockStride + row * plane.stride, plane.width);
            }
        }
    }
}

// Moves the blocks in one launch of two ranges, which meet at a random byte.
void Launch(const std::vector<Plane>& planes, const std::vector<uint64_t>& ids, uint8_t* packed,
            bool toCache) {
    const uint64_t blockBytes = BlockBytes(planes), total = ids.size() * blockBytes;
    const uint64_t edges[] = {0, 1 + generator() % (total - 1), total};
    std::vector<uint64_t> table;
    for (int range = 0; range < 2; ++range) {
        const uint64_t from = edges[range], to = edges[range + 1];
        const uint64_t first = from / blockBytes, last = (to + blockBytes - 1) / blockBytes;
        table.insert(table.end(), {blockBytes, uint64_t(packed + from), from % blockBytes,
                                   to - from, planes.size(), last - first});
        uint64_t offset = 0;
        for (const Plane& p : planes) {
            table.insert(table.end(),
                         {offset, uint64_t(p.base), p.width, p.stride, p.rows, p.blockStride});
            offset += p.rows * p.width;
        }
        table.insert(table.end(), ids.begin() + first, ids.begin() + last);
    }
    const uint64_t bytes = table.size() * 8;
    uint8_t *host = PinnedMemory(bytes), *device = DeviceMemory(bytes);
    std::memcpy(host, table.data(), bytes);
    emu_reset_counters();
    EXPECT(lmcache_ascend_copy(stream, cores, device, host, bytes, total, toCache) == ACL_SUCCESS);
    if (aclrtSynchronizeStream(stream) != ACL_SUCCESS) {
        std::fprintf(stderr, "%s\n", aclGetRecentErrMsg());
        std::exit(1);
    }
    // With every wanted byte right, this count leaves none for a stray write.
    int64_t written;
    EXPECT(emu_get("kernel_bytes", &written) && uint64_t(written) == total);
    aclrtFreeHost(host);
    aclrtFree(device);
}

void Check(const std::vector<Plane>& planes, const std::vector<uint64_t>& ids, uint64_t shift) {
    const uint64_t total = ids.size() * BlockBytes(planes);
    uint8_t* buffer = DeviceMemory(shift + total);
    for (const bool toCache : {false, true}) {
        ForEachRow(planes, ids, Fill);
        Fill(buffer + shift, total);
        const auto gather = [&] {
            Bytes rows;
            ForEachRow(planes, ids,
                       [&](uint8_t* row, uint64_t n) { rows.insert(rows.end(), row, row + n); });
            return rows;
        };
        const Bytes expected = toCache ? Bytes(buffer + shift, buffer + shift + total) : gather();
        Launch(planes, ids, buffer + shift, toCache);
        EXPECT(gather() == expected);
        EXPECT(std::memcmp(buffer + shift, expected.data(), total) == 0);
    }
    aclrtFree(buffer);
    ++checked;
}

void CheckRows(uint64_t width, uint64_t gap, uint64_t rows, uint64_t shift) {
    const uint64_t stride = width + gap, blocks = 3;
    uint8_t* wide = DeviceMemory(shift + blocks * rows * stride - gap);
    uint8_t* narrow = DeviceMemory(blocks * 7);
    Check({{wide + shift, width, stride, rows}, {narrow, 7, 7, 1}}, {2, 0}, shift);
    aclrtFree(wide);
    aclrtFree(narrow);
}

// The last of four heads, in K and V that take turns block by block.
void CheckOneHead(uint64_t width) {
    const uint64_t rows = 128, stride = 4 * width, half = rows * stride, blocks = 3;
    uint8_t* cache = DeviceMemory(blocks * 2 * half);
    uint8_t* key = cache + 3 * width;
    Check({{key, width, stride, rows, 2 * half}, {key + half, width, stride, rows, 2 * half}},
          {2, 0}, 0);
    aclrtFree(cache);
}

// Only the pages that are touched take memory.
void CheckFarOffsets() {
    const uint64_t gib = uint64_t{1} << 30, bytes = 24 * gib;
    void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    EXPECT(memory != MAP_FAILED);
    emu_declare(memory, bytes, 0);
    uint8_t* base = static_cast<uint8_t*>(memory);
    Check({{base + 1, 1000, 1 << 20, 1}}, {20000, 4096, 1}, 3);  // far blocks
    Check({{base, 3, 3, 1}}, {7 * gib, 5}, 0);                   // ids past 32 bits
    Check({{base, 33, 4 * gib + 32, 2}}, {1, 0}, 1);             // the longest gap of one copy
    Check({{base, 33, 4 * gib + 33, 2}}, {1, 0}, 1);             // and a longer one
    emu_forget(memory);
    munmap(memory, bytes);
}

}  // namespace

int main(int, char** arguments) {
    cores = std::atoi(arguments[1]);
    stream = StartStrictDevice();
    for (const uint64_t width : {1, 2, 31, 32, 33, 511, 513, 32767, 32769, 65535, 65536, 65537}) {
        for (const uint64_t gap : {0, 1, 37}) {
            CheckRows(width, gap, 1, gap % 5);
            CheckRows(width, gap, 3, gap % 7);
        }
    }
    CheckRows(1, 2, 5000, 1);  // more rows than one copy takes
    CheckRows(33, 5, 5000, 0);
    CheckRows((5 << 20) + 3, 9, 1, 7);
    for (const uint64_t width : {16, 160, 256, 1024}) CheckOneHead(width);
    CheckFarOffsets();
    std::printf("%d layouts\n", checked);
}
