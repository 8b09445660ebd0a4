// Controls the emulated device. Everything else goes through the ACL calls of acl/acl.h.
// Only emu_memcpy_batch needs a device on the calling thread. None is refused during a capture.
#pragma once

#include "acl/acl.h"

#ifdef __cplusplus
extern "C" {
#endif

enum { EMU_PAGEABLE = 0, EMU_DEVICE = 1, EMU_PINNED = 2, EMU_REGISTERED = 3 };

// Tells of memory that somebody else allocated: on `device`, or pinned if that is -1.
// An address declared n times is forgotten by the n-th call of emu_forget.
void emu_declare(void* start, uint64_t bytes, int32_t device);
void emu_forget(void* start);
int32_t emu_kind_of(const void* address);

// Runs `callback` in stream order, on whichever thread drains the stream and with no lock held.
void emu_enqueue(aclrtStream stream, void (*callback)(void*), void* argument);
// Runs what is queued on `stream`, or on every stream if it is null. Counts as no synchronisation.
// Returns the fault of that stream's device, if it has one.
aclError emu_drain(aclrtStream stream);
// Forgets every device's fault. On hardware, only a new process does.
void emu_recover(void);

// Counts copies made by a callback as `copies` DMAs that move `bytes` in all.
void emu_count_copies(aclrtMemcpyKind kind, uint64_t copies, uint64_t bytes);

// aclrtMemcpyAsync for each entry, up to the first error: a batched copy on an A2 or A3.
aclError emu_memcpy_batch(void* const* targets, const void* const* sources, const uint64_t* bytes,
                          uint64_t count, aclrtMemcpyKind kind, aclrtStream stream);

// Switches and counters, by the names in state.h. Both return 0 if there is no such name.
int32_t emu_get(const char* name, int64_t* value);
int32_t emu_set(const char* name, int64_t value);
const char* emu_switch_names(void);  // separated by spaces
const char* emu_counter_names(void);
void emu_reset_counters(void);
// Back to the defaults, overridden by FAKE_NPU_SWITCHES ("name=value,name=value").
// Returns 0 if that variable is malformed.
int32_t emu_reset_switches(void);

// The latest calls of aclrtMemcpyAsync since the counters were reset, oldest first.
typedef struct {
    uint64_t bytes;
    int32_t kind;         // an aclrtMemcpyKind
    int32_t host_memory;  // what its host side was; EMU_DEVICE if it had none
} emu_dma;
uint64_t emu_dmas(emu_dma* out, uint64_t capacity);

#ifdef __cplusplus
}
#endif
