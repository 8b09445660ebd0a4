// What the emulator's files share. It starts no threads: queued work runs on whoever waits for it.
#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <mutex>
#include <string>

#include "emulator.h"

// clang-format off
#define EMU_SWITCHES(X)                                                                           \
    X(chip, 2)               /* 2 is an A2, 3 an A3, 5 an A5 */                                   \
    X(devices, 8)                                                                                 \
    X(cores, 48)             /* vector cores that a device reports */                             \
    X(strict, 0)             /* poison, ordering and overlap checks in kernels; shuffled cores */ \
    X(no_bytes, 0)           /* DMAs and kernels are counted, but move nothing */                 \
    X(patience, 2)           /* queries of an event that say "not yet" before its work runs */    \
    X(refuse_register, 0)    /* refuses one in this many adjacent ranges; 1 refuses all */        \
    X(register_limit, -1)    /* bytes that may be registered at once */                           \
    X(map_limit, 200LL << 30)/* of those, bytes that may be mapped */                             \
    X(maps_host, 1)          /* vector cores can reach mapped memory, or else they fault */       \
    X(moved_pages, 0)        /* Linux has moved mapped pages: 1 unlocked ones, 2 all */           \
    X(stale_cache, 0)        /* kernels reread old bytes: 1 of host memory, 2 of tables */        \
    X(hold_register, 0)      /* a registration blocks for as long as this is set */               \
    X(already_registered, 0) /* somebody else has just registered whatever is offered */          \
    X(old_runtime, 0)        /* has aclrtHostRegister, and none of the later calls */             \
    X(silent_launch, 0)      /* a launch reports success and does nothing */                      \
    X(faulty_kernel, 0)      /* launches fault: 1 all, 2 those that reach the host */             \
    X(capturing, 0)          /* a graph is being captured in global mode */                       \
    X(fail_copies, 0)        /* the next so many DMAs and launches fault on the device */         \
    X(reject_copies, 0)      /* the next so many are refused when they are submitted */           \
    X(fail_after, 0)         /* so many succeed before those two take effect */

#define EMU_COUNTERS(X)                                                                           \
    X(submissions, 0) X(dmas, 0) X(launches, 0) X(h2d_bytes, 0) X(d2h_bytes, 0) X(d2d_bytes, 0)   \
    X(kernel_bytes, 0) X(callbacks, 0) X(records, 0) X(waits, 0) X(syncs, 0) X(queries, 0)        \
    X(blocking_copies, 0) X(registrations, 0) X(faults, 0) X(most_cores, 0)

// Read like counters, but never reset.
#define EMU_GAUGES(X) X(registered_bytes, 0) X(mapped_bytes, 0) X(queued, 0)
// clang-format on

namespace emu {

constexpr int kPoison = 0xA5;  // what fresh memory holds

struct Values {
#define X(name, initial) std::atomic<int64_t> name{initial};
    EMU_SWITCHES(X) EMU_COUNTERS(X) EMU_GAUGES(X)
#undef X
};
extern Values values;

// Guards the memory map, the streams and the log of DMAs. Never held while queued work runs.
extern std::mutex mutex;

// Thrown inside the emulator; leaves it as a status and the text of aclGetRecentErrMsg.
struct Error {
    aclError code = ACL_SUCCESS;
    std::string message;
};
aclError Report(const Error& error);

template <typename Body>
aclError Status(Body body) {
    try {
        body();
        return ACL_SUCCESS;
    } catch (const Error& error) {
        return Report(error);
    }
}

inline void Require(bool condition, aclError code, const char* message) {
    if (!condition) {
        throw Error{code, message};
    }
}

int32_t CurrentDevice();  // throws on a thread that has set none
void RequireNoCapture();
void LogDma(emu_dma dma);

// A stretch of known memory, by the addresses that its user must give.
struct Range {
    uint64_t start = 0, end = 0;
    uint64_t host = 0;  // where the bytes of `start` really are
    int32_t kind = EMU_PAGEABLE;
    int32_t device = -1;
    uint64_t cached = 0;  // under `stale_cache`, the copy that kernels read and write through

    bool Holds(uint64_t address, uint64_t bytes) const {
        return start <= address && address < end && bytes <= end - address;
    }
};
// The range in which a kernel on `device` may touch these bytes. Throws if there is none.
Range KernelRange(int32_t device, uint64_t address, uint64_t bytes);

// Queues a DMA or a launch. If it throws, or is made to fail with `faultCode`, the device has
// faulted: all its streams drop their submissions, and every later submission or wait fails.
void Submit(aclrtStream stream, aclError faultCode, std::function<void()> work);
void Drain(aclrtStream stream);

}  // namespace emu
