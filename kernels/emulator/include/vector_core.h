// What an emulated vector core does for kernel_operator.h. A broken rule ends the launch with a
// vector core exception, where the hardware would hang or corrupt data.
#pragma once

#include <cstdint>
#include <functional>

#include "acl/acl.h"

namespace emu {

// Queues a call of `kernel` for each of `cores` cores.
uint32_t Launch(uint32_t cores, aclrtStream stream, std::function<void()> kernel);

enum Pipe { kScalar, kCopyIn, kCopyOut, kAllPipes };

// A place in the core's Unified Buffer.
struct Local {
    uint32_t buffer = UINT32_MAX;
    uint64_t offset = 0;
};

// Gaps are in bytes in global memory, and in units of 32 bytes in the Unified Buffer.
struct Rows {
    uint32_t count, bytes, sourceGap, targetGap, elementBytes;
};

namespace core {

int64_t Index();
int64_t Count();

void OpenPipe();
uint32_t NewBuffer(uint32_t bytes);
uint32_t NewQueue(uint32_t buffers, uint32_t bytes, uint32_t depth);
Local Allocate(uint32_t queue);
void Enqueue(uint32_t queue, Local tensor);
Local Dequeue(uint32_t queue);
void Free(uint32_t queue, Local tensor);

void CopyIn(Local target, uint64_t source, Rows rows);
void CopyOut(uint64_t target, Local source, Rows rows);
void ReadLocal(void* value, Local source, uint32_t bytes);
void ReadGlobal(void* value, uint64_t source, uint32_t bytes);
void InvalidateCache();

void SetFlag(Pipe from, Pipe to, int id);
void WaitFlag(Pipe from, Pipe to, int id);
void Barrier(Pipe pipe);

}  // namespace core
}  // namespace emu
