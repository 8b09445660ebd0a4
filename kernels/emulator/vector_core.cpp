// Runs a kernel core by core. Limits, bounds and buffer states are always checked; strict mode adds
// poison, the order of pipes, overlapping writes and shuffled cores.
#include "vector_core.h"

#include <cstring>
#include <deque>
#include <numeric>
#include <random>
#include <tuple>

#include "ordering.h"

namespace emu {
namespace {

constexpr uint32_t kUbBytes = 184 * 1024;

struct Buffer {
    uint32_t start, bytes;
    enum State { kUnqueued, kFree, kAllocated, kEnqueued, kDequeued } state = kUnqueued;
    Clock signal{};  // of the flag that its last EnQue or FreeTensor set
};

struct Queue {
    uint32_t first, count, depth, next = 0;
    std::deque<uint32_t> enqueued;
};

// What the cores of one launch share.
struct Grid {
    int32_t device;
    int64_t cores;
    bool strict;
    std::vector<uint8_t> ub;
    GlobalWrites writes;
    std::array<Range, 4> recent{};  // saves most look-ups in the memory map
    size_t lookups = 0;
    int64_t bytesWritten = 0;
};

struct Core {
    Grid& grid;
    int64_t index;
    bool hasPipe = false, cacheInvalidated = false;
    uint32_t ubUsed = 0;
    std::vector<Buffer> buffers{};
    std::vector<Queue> queues{};
    std::map<std::tuple<Pipe, Pipe, int>, Clock> flags{};
    Pipes pipes{};
};

thread_local Core* running = nullptr;

uint64_t Padded(uint64_t bytes) { return (bytes + kUbUnit - 1) / kUbUnit * kUbUnit; }

const Range& GlobalRange(uint64_t address, uint64_t bytes) {
    Grid& grid = running->grid;
    auto range = std::find_if(grid.recent.begin(), grid.recent.end(),
                              [&](const Range& known) { return known.Holds(address, bytes); });
    if (range == grid.recent.end()) {
        range = grid.recent.begin() + grid.lookups++ % grid.recent.size();
        *range = KernelRange(grid.device, address, bytes);
    }
    return *range;
}

const uint8_t* Readable(uint64_t address, uint64_t bytes) {
    const Range& range = GlobalRange(address, bytes);
    const uint64_t base = range.cached ? range.cached : range.host;
    return reinterpret_cast<uint8_t*>(base + (address - range.start));
}

void Write(uint64_t address, const uint8_t* source, uint64_t bytes) {
    const Range& range = GlobalRange(address, bytes);
    for (const uint64_t base : {range.host, range.cached}) {
        if (base) {
            std::memcpy(reinterpret_cast<void*>(base + (address - range.start)), source, bytes);
        }
    }
}

// The bytes at `place`, for the operation that `pipe` has just issued.
uint8_t* Ub(Pipe pipe, Local place, uint64_t bytes) {
    Rule(place.buffer < running->buffers.size(), "a local tensor has no buffer");
    const Buffer& buffer = running->buffers[place.buffer];
    Rule(buffer.state != Buffer::kFree, "a local tensor is used after FreeTensor");
    Rule(place.offset + bytes <= buffer.bytes, "an access runs past the end of its local buffer");
    if (running->grid.strict) {
        running->pipes.TouchLocal(pipe, buffer.start + place.offset, bytes);
    }
    return running->grid.ub.data() + buffer.start + place.offset;
}

void CheckCopy(Local place, Rows rows) {
    Rule(1 <= rows.count && rows.count <= 4095, "blockCount must be 1 to 4095");
    Rule(1 <= rows.bytes && rows.bytes <= 2097151, "blockLen must be 1 to 2097151");
    Rule(rows.bytes % rows.elementBytes == 0, "blockLen must be whole elements");
    Rule(place.offset % kUbUnit == 0, "a local address must be aligned to 32 bytes");
}

Queue& FindQueue(uint32_t id) {
    Rule(id < running->queues.size(), "a queue is used before InitBuffer");
    return running->queues[id];
}

Buffer& BufferOf(const Queue& queue, Local tensor) {
    Rule(tensor.buffer - queue.first < queue.count, "the tensor is not from this queue");
    return running->buffers[tensor.buffer];
}

void RunCores(Grid grid, const std::function<void()>& kernel) {
    std::vector<int64_t> order(grid.cores);
    std::iota(order.begin(), order.end(), 0);
    if (grid.strict) {
        thread_local std::mt19937 random;  // the default seed: a failure repeats
        std::shuffle(order.begin(), order.end(), random);
    }
    grid.ub.resize(kUbBytes);
    for (const int64_t index : order) {
        Core core{grid, index};
        running = &core;
        kernel();
        Rule(core.flags.empty(), "a SetFlag has no WaitFlag");
        for (const Buffer& buffer : core.buffers) {
            Rule(buffer.state <= Buffer::kFree, "the kernel ends without FreeTensor");
        }
    }
    values.kernel_bytes += grid.bytesWritten;
}

}  // namespace

uint32_t Launch(uint32_t cores, aclrtStream stream, std::function<void()> kernel) {
    return Status([&] {
        const int32_t device = CurrentDevice();
        Require(1 <= cores && cores <= 65535, ACL_ERROR_RT_PARAM_INVALID,
                "blockDim must be 1 to 65535");
        if (values.silent_launch) {
            return;
        }
        const bool move = !values.no_bytes, strict = values.strict;
        Submit(stream, ACL_ERROR_RT_VECTOR_CORE_EXCEPTION, [=] {
            Rule(values.faulty_kernel != 1, "the kernel faults on request");
            if (move) {
                RunCores({device, cores, strict, {}, {}}, kernel);
            }
        });
        ++values.submissions;
        ++values.launches;
        values.most_cores = std::max<int64_t>(values.most_cores, cores);
    });
}

namespace core {

int64_t Index() { return running->index; }
int64_t Count() { return running->grid.cores; }

void OpenPipe() {
    Rule(!running->hasPipe, "a kernel may have only one TPipe");
    running->hasPipe = true;
}

uint32_t NewBuffer(uint32_t bytes) {
    Core& core = *running;
    Rule(core.buffers.size() < 64, "a kernel may have at most 64 buffers");
    Rule(core.ubUsed + Padded(bytes) <= kUbBytes, "the buffers exceed 184 KiB");
    core.buffers.push_back({core.ubUsed, uint32_t(Padded(bytes))});
    if (core.grid.strict) {
        std::memset(core.grid.ub.data() + core.ubUsed, kPoison, Padded(bytes));
    }
    core.ubUsed += Padded(bytes);
    return core.buffers.size() - 1;
}

uint32_t NewQueue(uint32_t buffers, uint32_t bytes, uint32_t depth) {
    running->queues.push_back({uint32_t(running->buffers.size()), buffers, depth, 0, {}});
    for (uint32_t i = 0; i < buffers; ++i) {
        const uint32_t id = NewBuffer(bytes);
        running->buffers[id].state = Buffer::kFree;
    }
    return running->queues.size() - 1;
}

Local Allocate(uint32_t id) {
    Queue& queue = FindQueue(id);
    for (uint32_t tried = 0; tried < queue.count; ++tried) {
        const uint32_t candidate = queue.first + queue.next++ % queue.count;
        Buffer& buffer = running->buffers[candidate];
        if (buffer.state == Buffer::kFree) {
            buffer.state = Buffer::kAllocated;
            running->pipes.Await(kCopyIn, buffer.signal);
            return {candidate, 0};
        }
    }
    throw Error{ACL_ERROR_RT_VECTOR_CORE_EXCEPTION, "AllocTensor with no free buffer hangs"};
}

void Enqueue(uint32_t id, Local tensor) {
    Queue& queue = FindQueue(id);
    Buffer& buffer = BufferOf(queue, tensor);
    Rule(buffer.state == Buffer::kAllocated, "EnQue needs a tensor fresh from AllocTensor");
    Rule(queue.enqueued.size() < queue.depth, "EnQue past the depth of the queue");
    buffer.state = Buffer::kEnqueued;
    buffer.signal = running->pipes.Signal(kCopyIn);
    queue.enqueued.push_back(tensor.buffer);
}

Local Dequeue(uint32_t id) {
    Queue& queue = FindQueue(id);
    Rule(!queue.enqueued.empty(), "DeQue on an empty queue");
    const Local tensor{queue.enqueued.front(), 0};
    queue.enqueued.pop_front();
    Buffer& buffer = BufferOf(queue, tensor);
    buffer.state = Buffer::kDequeued;
    running->pipes.Await(kCopyOut, buffer.signal);
    return tensor;
}

void Free(uint32_t id, Local tensor) {
    Buffer& buffer = BufferOf(FindQueue(id), tensor);
    Rule(buffer.state == Buffer::kDequeued, "FreeTensor needs a tensor fresh from DeQue");
    buffer.state = Buffer::kFree;
    buffer.signal = running->pipes.Signal(kCopyOut);
}

void CopyIn(Local target, uint64_t source, Rows rows) {
    CheckCopy(target, rows);
    running->pipes.Issue(kCopyIn);
    const uint64_t padded = Padded(rows.bytes);
    for (uint32_t row = 0; row < rows.count; ++row) {
        uint8_t* local = Ub(kCopyIn, target, padded);
        std::memcpy(local, Readable(source, rows.bytes), rows.bytes);
        if (running->grid.strict) {
            std::memset(local + rows.bytes, kPoison, padded - rows.bytes);
        }
        source += uint64_t{rows.bytes} + rows.sourceGap;
        target.offset += padded + uint64_t{rows.targetGap} * kUbUnit;
    }
}

void CopyOut(uint64_t target, Local source, Rows rows) {
    CheckCopy(source, rows);
    Core& core = *running;
    const uint64_t number = core.pipes.Issue(kCopyOut);
    const uint64_t padded = Padded(rows.bytes);
    for (uint32_t row = 0; row < rows.count; ++row) {
        const uint8_t* local = Ub(kCopyOut, source, padded);
        if (core.grid.strict) {
            core.grid.writes.Add(target, target + rows.bytes, core.index, number, core.pipes);
        }
        Write(target, local, rows.bytes);
        target += uint64_t{rows.bytes} + rows.targetGap;
        source.offset += padded + uint64_t{rows.sourceGap} * kUbUnit;
    }
    core.grid.bytesWritten += int64_t{rows.count} * rows.bytes;
}

void ReadLocal(void* value, Local source, uint32_t bytes) {
    running->pipes.Issue(kScalar);
    std::memcpy(value, Ub(kScalar, source, bytes), bytes);
}

void ReadGlobal(void* value, uint64_t source, uint32_t bytes) {
    Rule(source % bytes == 0, "a scalar read of global memory is misaligned");
    Rule(running->cacheInvalidated || !running->grid.strict,
         "a scalar read of global memory may be stale without DataCacheCleanAndInvalid");
    std::memcpy(value, Readable(source, bytes), bytes);
    if (values.stale_cache == 2) {
        thread_local std::map<uint64_t, uint64_t> firstRead;
        auto [entry, isNew] = firstRead.try_emplace(source);
        void* kept = &entry->second;
        std::memcpy(isNew ? kept : value, isNew ? value : kept, bytes);
    }
}

void InvalidateCache() { running->cacheInvalidated = true; }

void SetFlag(Pipe from, Pipe to, int id) {
    Rule(0 <= id && id < 8, "an event id must be 0 to 7");
    const Clock signal = running->pipes.Signal(from);
    Rule(running->flags.try_emplace({from, to, id}, signal).second, "a SetFlag has no WaitFlag");
}

void WaitFlag(Pipe from, Pipe to, int id) {
    auto flag = running->flags.find({from, to, id});
    Rule(flag != running->flags.end(), "a WaitFlag with no SetFlag never returns");
    running->pipes.Await(to, flag->second);
    running->flags.erase(flag);
}

void Barrier(Pipe pipe) { running->pipes.Barrier(pipe); }

}  // namespace core
}  // namespace emu
