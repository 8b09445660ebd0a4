// Stands in for the launch stub that CANN generates from the kernel's signature.
#pragma once

#include "vector_core.h"

extern "C" void copy_planes(uint8_t* table, uint64_t totalBytes, uint32_t toCache);

inline uint32_t aclrtlaunch_copy_planes(uint32_t cores, aclrtStream stream, void* table,
                                        uint64_t totalBytes, uint32_t toCache) {
    return emu::Launch(cores, stream,
                       [=] { copy_planes(static_cast<uint8_t*>(table), totalBytes, toCache); });
}
