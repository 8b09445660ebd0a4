// Gathers blocks of a paged cache into packed memory, or scatters them back.
//
// The host describes a launch in a table of 64-bit words that holds one range after another.
// lmcache_ascend/npu/kernel.py writes it. Laid end to end, the ranges are `totalBytes` long. Each
// core takes an equal share of that, so that the work is even whatever the shape of the rows.
#include "kernel_operator.h"

// Named, so that our names hide any that a release of CANN adds.
namespace lmcache_ascend {

using namespace AscendC;

constexpr uint32_t kTileBytes = 64 * 1024;  // two of them fit in the 184 KiB of a core's buffer
constexpr uint32_t kUbAlignment = 32;
constexpr uint32_t kShareAlignment = 512;  // global memory is fastest at multiples of this
constexpr uint64_t kMaxGap = 0xFFFFFFFF;
static_assert(kTileBytes / kUbAlignment <= 4095, "a copy takes at most 4095 rows");

// Some bytes of a list of blocks, each block being its planes' rows in turn. In the table it is
// followed by its planes, and then by its block ids.
struct BlockRange {
    uint64_t blockBytes;
    uint64_t packed;  // address of the packed bytes
    uint64_t begin;   // where in the first block they start
    uint64_t bytes;
    uint64_t numPlanes;
    uint64_t numBlocks;
};
constexpr uint64_t kRangeWords = 6;

struct Plane {
    uint64_t offset;  // of its rows in a packed block
    uint64_t base;
    uint64_t rowBytes;
    uint64_t rowStride;
    uint64_t rowsPerBlock;
    uint64_t blockStride;
};
constexpr uint64_t kPlaneWords = 6;

__aicore__ inline uint64_t Least(uint64_t a, uint64_t b) { return a < b ? a : b; }

__aicore__ inline uint64_t RoundUp(uint64_t n, uint64_t unit) {
    return (n + unit - 1) / unit * unit;
}

class Copier {
public:
    __aicore__ inline Copier() {}

    __aicore__ inline void Init(TPipe& pipe, GM_ADDR table, bool toCache) {
        toCache_ = toCache;
        table_.SetGlobalBuffer(reinterpret_cast<__gm__ uint64_t*>(table));
        // The host rewrites the table between launches, and scalar reads go through a cache.
        DataCacheCleanAndInvalid<uint64_t, CacheLine::ENTIRE_DATA_CACHE>(table_);
        pipe.InitBuffer(tiles_, 2, kTileBytes);
    }

    // Copies [first, last) of the ranges laid end to end.
    __aicore__ inline void CopyShare(uint64_t first, uint64_t last) {
        uint64_t word = 0;
        uint64_t start = 0;
        while (first < last) {
            const BlockRange range = ReadRange(word);
            const uint64_t end = Least(start + range.bytes, last);
            if (first < end) {
                CopyRange(range, word + kRangeWords, first - start, end - first);
                first = end;
            }
            start += range.bytes;
            word += kRangeWords + range.numPlanes * kPlaneWords + range.numBlocks;
        }
    }

private:
    __aicore__ inline BlockRange ReadRange(uint64_t word) {
        BlockRange range;
        range.blockBytes = table_.GetValue(word);
        range.packed = table_.GetValue(word + 1);
        range.begin = table_.GetValue(word + 2);
        range.bytes = table_.GetValue(word + 3);
        range.numPlanes = table_.GetValue(word + 4);
        range.numBlocks = table_.GetValue(word + 5);
        return range;
    }

    __aicore__ inline Plane ReadPlane(uint64_t word) {
        Plane plane;
        plane.offset = table_.GetValue(word);
        plane.base = table_.GetValue(word + 1);
        plane.rowBytes = table_.GetValue(word + 2);
        plane.rowStride = table_.GetValue(word + 3);
        plane.rowsPerBlock = table_.GetValue(word + 4);
        plane.blockStride = table_.GetValue(word + 5);
        return plane;
    }

    // The plane that holds byte `offset` of a packed block.
    __aicore__ inline uint64_t FindPlane(uint64_t planesWord, uint64_t numPlanes, uint64_t offset) {
        uint64_t low = 0;
        uint64_t high = numPlanes;
        while (high - low > 1) {
            const uint64_t middle = (low + high) / 2;
            if (table_.GetValue(planesWord + middle * kPlaneWords) <= offset) {
                low = middle;
            } else {
                high = middle;
            }
        }
        return low;
    }

    // Copies `bytes` of a range, from `skip` bytes into it. Its planes start at `planesWord`.
    __aicore__ inline void CopyRange(const BlockRange& range, uint64_t planesWord, uint64_t skip,
                                     uint64_t bytes) {
        uint64_t idWord =
            planesWord + range.numPlanes * kPlaneWords + (range.begin + skip) / range.blockBytes;
        uint64_t offset = (range.begin + skip) % range.blockBytes;
        uint64_t index = FindPlane(planesWord, range.numPlanes, offset);
        uint64_t packed = range.packed + skip;
        while (bytes > 0) {
            const Plane plane = ReadPlane(planesWord + index * kPlaneWords);
            const uint64_t planeBytes = plane.rowsPerBlock * plane.rowBytes;
            const uint64_t step = Least(bytes, plane.offset + planeBytes - offset);
            const uint64_t block = plane.base + table_.GetValue(idWord) * plane.blockStride;
            CopyRows(plane, block, offset - plane.offset, packed, step);
            packed += step;
            offset += step;
            bytes -= step;
            if (++index == range.numPlanes) {
                index = 0;
                offset = 0;
                ++idWord;
            }
        }
    }

    // Copies `bytes` of a plane's rows, from `skip` bytes into the block at address `block`.
    __aicore__ inline void CopyRows(const Plane& plane, uint64_t block, uint64_t skip,
                                    uint64_t packed, uint64_t bytes) {
        const uint64_t gap = plane.rowStride - plane.rowBytes;
        uint64_t row = skip / plane.rowBytes;
        uint64_t column = skip % plane.rowBytes;
        while (bytes > 0) {
            const uint64_t width = Least(Least(plane.rowBytes - column, bytes), kTileBytes);
            uint64_t rows = 1;
            if (width == plane.rowBytes && gap <= kMaxGap) {  // short rows share one strided copy
                rows = Least(bytes / width, kTileBytes / RoundUp(width, kUbAlignment));
            }
            CopyTile(block + row * plane.rowStride + column, packed,
                     static_cast<uint16_t>(rows), static_cast<uint32_t>(width),
                     static_cast<uint32_t>(rows > 1 ? gap : 0));
            packed += rows * width;
            bytes -= rows * width;
            column += width;
            if (column == plane.rowBytes) {
                column = 0;
                row += rows;
            }
        }
    }

    // The queue has two buffers, so one tile comes in while the one before it goes out.
    __aicore__ inline void CopyTile(uint64_t cache, uint64_t packed, uint16_t rows, uint32_t width,
                                    uint32_t cacheGap) {
        GlobalTensor<uint8_t> source;
        GlobalTensor<uint8_t> target;
        source.SetGlobalBuffer(reinterpret_cast<__gm__ uint8_t*>(toCache_ ? packed : cache));
        target.SetGlobalBuffer(reinterpret_cast<__gm__ uint8_t*>(toCache_ ? cache : packed));
        const uint32_t sourceGap = toCache_ ? 0 : cacheGap;
        const uint32_t targetGap = toCache_ ? cacheGap : 0;

        LocalTensor<uint8_t> incoming = tiles_.AllocTensor<uint8_t>();
        DataCopyPad(incoming, source, DataCopyExtParams(rows, width, sourceGap, 0, 0),
                    DataCopyPadExtParams<uint8_t>(false, 0, 0, 0));
        tiles_.EnQue(incoming);
        LocalTensor<uint8_t> outgoing = tiles_.DeQue<uint8_t>();
        DataCopyPad(target, outgoing, DataCopyExtParams(rows, width, 0, targetGap, 0));
        tiles_.FreeTensor(outgoing);
    }

    TQueBind<TPosition::VECIN, TPosition::VECOUT, 1> tiles_;
    GlobalTensor<uint64_t> table_;
    bool toCache_;
};

__aicore__ inline void CopyPlanes(GM_ADDR table, uint64_t totalBytes, bool toCache) {
    const uint64_t cores = static_cast<uint64_t>(GetBlockNum());
    const uint64_t share = RoundUp((totalBytes + cores - 1) / cores, kShareAlignment);
    const uint64_t first = static_cast<uint64_t>(GetBlockIdx()) * share;

    TPipe pipe;
    Copier copier;
    copier.Init(pipe, table, toCache);
    copier.CopyShare(first, Least(first + share, totalBytes));
}

}  // namespace lmcache_ascend

// CANN's stub generator splits this signature on spaces, so every type in it is one word.
extern "C" __global__ __aicore__ void copy_planes(GM_ADDR table, uint64_t bytes, uint32_t toCache) {
    KERNEL_TASK_TYPE_DEFAULT(KERNEL_TYPE_AIV_ONLY);
    lmcache_ascend::CopyPlanes(table, bytes, toCache != 0);
}
