// Kernels and calls that each break one of the hardware's rules, and a few that keep them.
// Prints a line for each: its name, the ACL status, and the emulator's message.
#include <algorithm>
#include <cstring>
#include <functional>
#include <string>
#include <thread>
#include <vector>

#include "harness.h"
#include "kernel_operator.h"

using namespace AscendC;

namespace {

constexpr uint32_t kMemoryBytes = 4096;
aclrtStream stream;
uint8_t *source, *target;

// A core with a queue of two buffers and a plain buffer, 64 bytes each.
struct Core {
    Core() {
        pipe.InitBuffer(queue, 2, 64);
        pipe.InitBuffer(plain, 64);
        ub = plain.Get<uint8_t>();
    }
    template <typename T>
    void In(LocalTensor<T> to, uint32_t bytes = 32, uint16_t rows = 1, uint8_t* from = source) {
        GlobalTensor<T> global;
        global.SetGlobalBuffer(reinterpret_cast<T*>(from));
        DataCopyPad(to, global, DataCopyExtParams(rows, bytes, 0, 0, 0),
                    DataCopyPadExtParams<T>(false, 0, 0, 0));
    }
    void Out(LocalTensor<uint8_t> from, uint32_t bytes = 32, uint8_t* to = target) {
        GlobalTensor<uint8_t> global;
        global.SetGlobalBuffer(to);
        DataCopyPad(global, from, DataCopyExtParams(1, bytes, 0, 0, 0));
    }
    template <HardEvent event>
    void Sync() {
        SetFlag<event>(pipe.FetchEventID(event));
        WaitFlag<event>(pipe.FetchEventID(event));
    }
    LocalTensor<uint8_t> Alloc() { return queue.AllocTensor<uint8_t>(); }
    LocalTensor<uint8_t> Through(LocalTensor<uint8_t> tensor) {
        queue.EnQue(tensor);
        return queue.DeQue<uint8_t>();
    }

    TPipe pipe;
    TQueBind<TPosition::VECIN, TPosition::VECOUT, 1> queue;
    TBuf<TPosition::VECCALC> plain;
    LocalTensor<uint8_t> ub;
};

void Print(const char* name, aclError status) {
    const char* message = aclGetRecentErrMsg();
    std::printf("%s|%d|%s\n", name, status, message ? message : "");
    emu_recover();
}

void Queue(std::function<void(Core&)> kernel, uint32_t cores = 1) {
    EXPECT(emu::Launch(cores, stream, [=] { Core core; kernel(core); }) == 0);
}

void Run(const char* name, std::function<void(Core&)> kernel, uint32_t cores = 1) {
    std::memset(source, 1, kMemoryBytes);
    std::memset(target, 0, kMemoryBytes);
    Queue(kernel, cores);
    Print(name, aclrtSynchronizeStream(stream));
}

void Observe(const char* name, int value) { std::printf("%s|0|%d\n", name, value); }

void Relay(Core& c) { c.In(c.ub); c.Sync<HardEvent::MTE2_MTE3>(); c.Out(c.ub); }

void Limits() {
    Run("too many rows", [](Core& c) { c.In(c.ub, 1, 4096); });
    Run("no rows", [](Core& c) { c.In(c.ub, 1, 0); });
    Run("row too long", [](Core& c) { c.In(c.ub, 1 << 21); });
    Run("half an element", [](Core& c) { c.In(c.plain.Get<uint32_t>(), 6); });
    Run("misaligned", [](Core& c) { c.In(c.ub[1]); });
    Run("padding overflows", [](Core& c) { c.In(c.ub, 1, 3); });
    Run("too much buffer", [](Core& c) { c.pipe.InitBuffer(c.plain, 184 * 1024); });
    Run("too many buffers", [](Core& c) { c.pipe.InitBuffer(c.queue, 62, 32); });
    Run("two pipes", [](Core&) { TPipe second; });
    Run("past the allocation", [](Core& c) { c.In(c.ub, 32, 1, source + kMemoryBytes - 31); });
}

void Poison() {
    Run("copy", Relay);
    Observe("copied byte", target[31]);
    Observe("byte after the copy", target[32]);
    Run("unwritten buffer", [](Core& c) { c.Out(c.ub); });
    Observe("fresh byte", target[0]);
    Run("filler", [](Core& c) {
        c.In(c.ub);
        PipeBarrier<PIPE_MTE2>();
        c.In(c.ub, 5);
        c.Sync<HardEvent::MTE2_MTE3>();
        c.Out(c.ub, 6);
    });
    Observe("filler byte", target[5]);
    Observe("byte after an odd copy", target[6]);
}

void BufferStates() {
    Run("none free", [](Core& c) { c.Alloc(); c.Alloc(); c.Alloc(); });
    Run("past the depth", [](Core& c) { c.queue.EnQue(c.Alloc()); c.queue.EnQue(c.Alloc()); });
    Run("empty queue", [](Core& c) { c.queue.DeQue<uint8_t>(); });
    Run("double free", [](Core& c) {
        auto tensor = c.Through(c.Alloc());
        c.queue.FreeTensor(tensor);
        c.queue.FreeTensor(tensor);
    });
    Run("use after free", [](Core& c) {
        auto tensor = c.Through(c.Alloc());
        c.queue.FreeTensor(tensor);
        c.Out(tensor);
    });
    Run("never freed", [](Core& c) { c.Through(c.Alloc()); });
}

void Order() {
    Run("out before in", [](Core& c) { c.In(c.ub); c.Out(c.ub); });
    Run("in after EnQue", [](Core& c) { auto t = c.Through(c.Alloc()); c.In(t); c.Out(t); });
    Run("scalar before in", [](Core& c) { c.In(c.ub); c.ub.GetValue(0); });
    Run("refill before out", [](Core& c) { Relay(c); c.In(c.ub); });
    const auto read = [](Core& c) { c.In(c.ub); c.Sync<HardEvent::MTE2_S>(); c.ub.GetValue(0); };
    Run("refill before scalar", [=](Core& c) { read(c); c.In(c.ub); });
    Run("refill after scalar", [=](Core& c) { read(c); c.Sync<HardEvent::S_MTE2>(); c.In(c.ub); });
    Run("refill after out", [](Core& c) { Relay(c); c.Sync<HardEvent::MTE3_MTE2>(); c.In(c.ub); });
    Run("flag never awaited", [](Core&) { SetFlag<HardEvent::MTE2_S>(0); });
    Run("flag never set", [](Core&) { WaitFlag<HardEvent::MTE2_S>(0); });
    Run("stale scalar cache", [](Core&) {
        GlobalTensor<uint8_t> global;
        global.SetGlobalBuffer(source);
        global.GetValue(0);
    });
}

void Overlaps() {
    Run("overlap in", [](Core& c) { c.In(c.ub); c.In(c.ub); });
    Run("overlap out", [](Core& c) { c.Out(c.ub); c.Out(c.ub, 32, target + 31); });
    Run("after a barrier", [](Core& c) { c.Out(c.ub); PipeBarrier<PIPE_MTE3>(); c.Out(c.ub); });
    Run("overlap between cores", [](Core& c) { c.Out(c.ub, 32, target + 31 * GetBlockIdx()); }, 2);
    std::vector<int64_t> order;
    Run("adjacent cores", [&](Core& c) {
        order.push_back(GetBlockIdx());
        c.Out(c.ub, 31, target + 31 * GetBlockIdx());
    }, 48);
    Observe("cores in order", std::is_sorted(order.begin(), order.end()));
}

void HostSide() {
    std::memset(target, 0, kMemoryBytes);
    Queue(Relay);
    Observe("byte before the drain", target[0]);
    std::memset(source, 9, kMemoryBytes);
    emu_drain(stream);
    Observe("byte rewritten early", target[0]);

    uint8_t* table = DeviceMemory(32);
    Queue([=](Core& c) { c.In(c.ub, 32, 1, table); });
    aclrtFree(table);
    Print("freed early", aclrtSynchronizeStream(stream));

    alignas(4096) static uint8_t host[8192];
    void *mapped, *second;
    EXPECT(aclrtHostRegister(host, 4096, ACL_HOST_REGISTER_MAPPED, &mapped) == 0);
    EXPECT(aclrtHostRegister(host + 4096, 4096, ACL_HOST_REGISTER_MAPPED, &second) == 0);
    Run("mapped address", [=](Core& c) { c.Out(c.ub, 32, static_cast<uint8_t*>(mapped)); });
    Run("host address", [](Core& c) { c.Out(c.ub, 32, host); });
    const auto dma = [](const void* from) {
        return aclrtMemcpyAsync(target, 32, from, 32, ACL_MEMCPY_HOST_TO_DEVICE, stream);
    };
    Print("DMA from a mapped address", dma(mapped));
    Print("DMA across registrations", dma(host + 4090));
    Print("registered twice", aclrtHostRegister(host, 4096, ACL_HOST_REGISTER_MAPPED, &second));
    std::thread([&] { Print("no device", dma(host)); }).join();
    EXPECT(dma(host) == 0 && aclrtHostUnregister(host) == 0);
    Print("unregistered early", aclrtSynchronizeStream(stream));

    emu_set("silent_launch", 1);
    Run("silent launch", Relay);
    Observe("byte after a silent launch", target[0]);
}

}  // namespace

int main() {
    stream = StartStrictDevice();
    source = DeviceMemory(kMemoryBytes);
    target = DeviceMemory(kMemoryBytes);
    Limits();
    Poison();
    BufferStates();
    Order();
    Overlaps();
    HostSide();
}
