// What the test programs share: a device with one stream, and memory on it.
#pragma once

#include <cstdio>
#include <cstdlib>

#include "emulator.h"

#define EXPECT(condition)                                                      \
    if (!(condition)) {                                                        \
        std::fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #condition);   \
        std::exit(1);                                                          \
    }

inline aclrtStream StartStrictDevice() {
    aclrtStream stream;
    emu_set("strict", 1);
    EXPECT(aclrtSetDevice(0) == ACL_SUCCESS);
    EXPECT(aclrtCreateStream(&stream) == ACL_SUCCESS);
    return stream;
}

inline uint8_t* DeviceMemory(size_t bytes) {
    void* memory;
    EXPECT(aclrtMalloc(&memory, bytes, ACL_MEM_MALLOC_HUGE_FIRST) == ACL_SUCCESS);
    return static_cast<uint8_t*>(memory);
}

inline uint8_t* PinnedMemory(size_t bytes) {
    void* memory;
    EXPECT(aclrtMallocHost(&memory, bytes) == ACL_SUCCESS);
    return static_cast<uint8_t*>(memory);
}
