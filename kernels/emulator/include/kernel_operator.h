// The part of AscendC that a copy kernel needs, for g++.
#pragma once

#include <cstdint>

#include "vector_core.h"

#define __global__
#define __aicore__
#define __gm__
#define GM_ADDR __gm__ uint8_t*
#define KERNEL_TASK_TYPE_DEFAULT(type) static_assert(type == KERNEL_TYPE_AIV_ONLY)

enum KernelMetaType { KERNEL_TYPE_AIV_ONLY };
enum pipe_t { PIPE_MTE2 = emu::kCopyIn, PIPE_MTE3 = emu::kCopyOut, PIPE_ALL = emu::kAllPipes };

namespace AscendC {

enum class TPosition { VECIN, VECOUT, VECCALC };
enum class CacheLine { ENTIRE_DATA_CACHE };
// The pipe that sets the flag times 4, plus the pipe that waits for it.
enum class HardEvent { S_MTE2 = 1, MTE2_S = 4, MTE2_MTE3 = 6, MTE3_MTE2 = 9 };
using TEventID = int8_t;

inline int64_t GetBlockIdx() { return emu::core::Index(); }
inline int64_t GetBlockNum() { return emu::core::Count(); }

template <typename T>
struct GlobalTensor {
    void SetGlobalBuffer(T* start) { address = reinterpret_cast<uint64_t>(start); }
    GlobalTensor operator[](uint64_t index) const { return {address + index * sizeof(T)}; }
    T GetValue(uint64_t index) const {
        T value;
        emu::core::ReadGlobal(&value, (*this)[index].address, sizeof(T));
        return value;
    }
    uint64_t address = 0;
};

template <typename T>
struct LocalTensor {
    LocalTensor operator[](uint32_t index) const {
        return {{place.buffer, place.offset + index * sizeof(T)}};
    }
    T GetValue(uint32_t index) const {
        T value;
        emu::core::ReadLocal(&value, (*this)[index].place, sizeof(T));
        return value;
    }
    emu::Local place;
};

template <TPosition from, TPosition to, int32_t depth>
struct TQueBind {
    static_assert(from == TPosition::VECIN && to == TPosition::VECOUT,
                  "only this pair orders a copy out after a copy in");
    template <typename T>
    LocalTensor<T> AllocTensor() {
        return {emu::core::Allocate(id)};
    }
    template <typename T>
    bool EnQue(const LocalTensor<T>& tensor) {
        emu::core::Enqueue(id, tensor.place);
        return true;
    }
    template <typename T>
    LocalTensor<T> DeQue() {
        return {emu::core::Dequeue(id)};
    }
    template <typename T>
    void FreeTensor(LocalTensor<T>& tensor) {
        emu::core::Free(id, tensor.place);
    }
    uint32_t id = UINT32_MAX;
};

template <TPosition position>
struct TBuf {
    template <typename T>
    LocalTensor<T> Get() {
        return {place};
    }
    emu::Local place;
};

struct TPipe {
    TPipe() { emu::core::OpenPipe(); }
    template <TPosition from, TPosition to, int32_t depth>
    bool InitBuffer(TQueBind<from, to, depth>& queue, uint8_t buffers, uint32_t bytes) {
        queue.id = emu::core::NewQueue(buffers, bytes, depth);
        return true;
    }
    template <TPosition position>
    bool InitBuffer(TBuf<position>& buffer, uint32_t bytes) {
        buffer.place.buffer = emu::core::NewBuffer(bytes);
        return true;
    }
    TEventID FetchEventID(HardEvent) { return 0; }
};

struct DataCopyExtParams {
    DataCopyExtParams(uint16_t count, uint32_t length, uint32_t sourceGap, uint32_t targetGap,
                      uint32_t /* reserved */)
        : blockCount(count), blockLen(length), srcStride(sourceGap), dstStride(targetGap) {}
    uint16_t blockCount;
    uint32_t blockLen, srcStride, dstStride;
};

template <typename T>
struct DataCopyPadExtParams {
    DataCopyPadExtParams(bool, uint8_t, uint8_t, T) {}
};

template <typename T>
void DataCopyPad(const LocalTensor<T>& target, const GlobalTensor<T>& source,
                 const DataCopyExtParams& p, const DataCopyPadExtParams<T>&) {
    emu::core::CopyIn(target.place, source.address,
                      {p.blockCount, p.blockLen, p.srcStride, p.dstStride, sizeof(T)});
}

template <typename T>
void DataCopyPad(const GlobalTensor<T>& target, const LocalTensor<T>& source,
                 const DataCopyExtParams& p) {
    emu::core::CopyOut(target.address, source.place,
                       {p.blockCount, p.blockLen, p.srcStride, p.dstStride, sizeof(T)});
}

template <HardEvent event>
void SetFlag(TEventID id) {
    emu::core::SetFlag(emu::Pipe(int(event) / 4), emu::Pipe(int(event) % 4), id);
}

template <HardEvent event>
void WaitFlag(TEventID id) {
    emu::core::WaitFlag(emu::Pipe(int(event) / 4), emu::Pipe(int(event) % 4), id);
}

template <pipe_t pipe>
void PipeBarrier() {
    emu::core::Barrier(emu::Pipe(pipe));
}

template <typename T, CacheLine lines>
void DataCacheCleanAndInvalid(const GlobalTensor<T>&) {
    emu::core::InvalidateCache();
}

}  // namespace AscendC
