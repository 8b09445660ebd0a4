// The plain C face of the kernel, for ctypes. Built by an ordinary compiler.
#include <acl/acl.h>

#include <cstdint>

#include "aclrtlaunch_copy_planes.h"

extern "C" {

// Raised with every change to the table's layout or the call below, so that a library left by
// another release is refused.
uint32_t lmcache_ascend_abi() { return 2; }

// Queues the upload of a table from pinned memory, then the kernel that reads it. `hostTable` must
// stay as it is until the stream has passed this point. Returns an ACL status.
int32_t lmcache_ascend_copy(aclrtStream stream, uint32_t cores, void* deviceTable,
                            const void* hostTable, uint64_t tableBytes, uint64_t totalBytes,
                            uint32_t toCache) {
    const aclError status = aclrtMemcpyAsync(deviceTable, tableBytes, hostTable, tableBytes,
                                             ACL_MEMCPY_HOST_TO_DEVICE, stream);
    if (status != ACL_SUCCESS) {
        return status;
    }
    return static_cast<int32_t>(
        aclrtlaunch_copy_planes(cores, stream, deviceTable, totalBytes, toCache));
}

}  // extern "C"
