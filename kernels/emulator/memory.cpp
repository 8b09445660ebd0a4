// Which memory the device knows, and DMAs between such memory.
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <map>
#include <vector>

#include "state.h"

namespace emu {
namespace {

constexpr uint64_t kPageBytes = 4096;
// A small DMA with pageable memory moves even under `no_bytes`: it holds block ids, say, not KV.
constexpr uint64_t kMaxControlBytes = 4096;
// No process has addresses this high, so a mapped address is useless to the host. Ranges get a gap
// between them, since nothing promises that neighbours on the host are neighbours on the device.
constexpr uint64_t kFirstMappedAddress = uint64_t{1} << 60;
constexpr uint64_t kMappedGap = uint64_t{1} << 21;
constexpr uint64_t kA3MappingAlignment = 64 * 1024;  // wrong reads were seen with less

struct Known {
    Range range;
    int64_t declarations = 1;
    uint64_t mapped = 0;
    bool foreign = false;  // registered by the switch `already_registered`
    bool locked = false;   // by mlock
    mutable std::vector<uint8_t> copy{};  // what kernels see where they miss the host's bytes
};
using Map = std::map<uint64_t, Known>;
Map& byHostAddress = *new Map;
Map& byMappedAddress = *new Map;
uint64_t nextMappedAddress = kFirstMappedAddress;

uint64_t Number(const void* address) { return reinterpret_cast<uint64_t>(address); }

const Known* Containing(const Map& map, uint64_t address) {
    auto after = map.upper_bound(address);
    if (after == map.begin()) {
        return nullptr;
    }
    const Known& known = std::prev(after)->second;
    return known.range.Holds(address, 1) ? &known : nullptr;
}

// Nobody unregisters foreign ranges, so they last until their addresses are used again.
void DropForeign(uint64_t start, uint64_t end) {
    const Known* before = Containing(byHostAddress, start);
    auto entry = byHostAddress.lower_bound(before ? before->range.start : start);
    while (entry != byHostAddress.end() && entry->first < end) {
        if (entry->second.foreign) {
            byMappedAddress.erase(entry->second.mapped);
            entry = byHostAddress.erase(entry);
        } else {
            ++entry;
        }
    }
}

void CheckDeviceSide(int32_t device, const void* address, uint64_t bytes) {
    std::lock_guard lock(mutex);
    const Known* known = Containing(byHostAddress, Number(address));
    Require(known && known->range.device == device && known->range.Holds(Number(address), bytes),
            ACL_ERROR_RT_PARAM_INVALID, "the device side of a DMA is not this device's memory");
}

// Returns the kind of host memory, and sets `blocks` if the host would wait for the DMA.
int32_t CheckHostSide(const void* address, uint64_t bytes, bool* blocks) {
    Require(address && Number(address) < kFirstMappedAddress, ACL_ERROR_RT_PARAM_INVALID,
            "a DMA takes the host address, not the mapped one");
    std::lock_guard lock(mutex);
    const Known* known = Containing(byHostAddress, Number(address));
    if (!known) {
        *blocks = true;
        return EMU_PAGEABLE;
    }
    Require(known->range.kind != EMU_DEVICE, ACL_ERROR_RT_PARAM_INVALID,
            "the host side of a DMA is device memory");
    Require(known->range.Holds(Number(address), bytes), ACL_ERROR_RT_PARAM_INVALID,
            "a DMA runs past the end of its pinned or registered range");
    *blocks = known->mapped;  // mapping alone does not make memory fit for asynchronous DMA
    return known->range.kind;
}

int32_t CheckDma(int32_t device, void* target, const void* source, uint64_t bytes,
                 aclrtMemcpyKind kind, bool* blocks) {
    if (kind == ACL_MEMCPY_DEVICE_TO_DEVICE) {
        CheckDeviceSide(device, source, bytes);
        CheckDeviceSide(device, target, bytes);
        return EMU_DEVICE;
    }
    const bool toDevice = kind == ACL_MEMCPY_HOST_TO_DEVICE;
    Require(toDevice || kind == ACL_MEMCPY_DEVICE_TO_HOST, ACL_ERROR_RT_FEATURE_NOT_SUPPORT,
            "this kind of DMA is not supported");
    CheckDeviceSide(device, toDevice ? target : source, bytes);
    return CheckHostSide(toDevice ? source : target, bytes, blocks);
}

void Allocate(void** address, size_t bytes, int32_t device) {
    RequireNoCapture();
    Require(bytes > 0, ACL_ERROR_RT_PARAM_INVALID, "cannot allocate nothing");
    Require(posix_memalign(address, 64, bytes) == 0, ACL_ERROR_RT_MEMORY_ALLOCATION, "no memory");
    std::memset(*address, kPoison, bytes);
    emu_declare(*address, bytes, device);
}

void Release(void* address, int32_t kind) {
    RequireNoCapture();
    Require(emu_kind_of(address) == kind, ACL_ERROR_RT_PARAM_INVALID, "freeing unknown memory");
    emu_forget(address);
    std::free(address);
}

// Returns the mapped address, or 0 for memory that is only pinned.
uint64_t Register(void* host, uint64_t bytes, bool maps) {
    CurrentDevice();
    RequireNoCapture();
    const uint64_t start = Number(host);
    Require(start % kPageBytes == 0 && bytes > 0, ACL_ERROR_RT_PARAM_INVALID,
            "only whole pages can be registered");
    while (values.hold_register) {
        usleep(1000);
    }
    const int64_t oneIn = values.refuse_register;
    Require(oneIn <= 0 || start / bytes % oneIn != 0, ACL_ERROR_RT_DRV_INTERNAL_ERROR,
            "the driver refused to register this memory");

    std::lock_guard lock(mutex);
    DropForeign(start, start + bytes);
    Require(!Containing(byHostAddress, start) &&
                byHostAddress.lower_bound(start) == byHostAddress.lower_bound(start + bytes),
            ACL_ERROR_HOST_MEMORY_ALREADY_REGISTERED, "this memory is already registered");
    const int64_t limit = values.register_limit;
    Require(limit < 0 || values.registered_bytes + int64_t(bytes) <= limit,
            ACL_ERROR_RT_MEMORY_ALLOCATION, "no more memory can be locked");
    Require(!maps || values.mapped_bytes + int64_t(bytes) <= values.map_limit,
            ACL_ERROR_RT_MEMORY_ALLOCATION, "the device has no room to map more pages");
    const uint64_t mapped = maps ? nextMappedAddress : 0;
    nextMappedAddress += (bytes / kMappedGap + 2) * kMappedGap;
    const bool foreign = values.already_registered;
    byHostAddress[start] = {{start, start + bytes, start, EMU_REGISTERED, -1}, 1, mapped, foreign};
    if (maps) {
        Known& seen = byMappedAddress[mapped] = {{mapped, mapped + bytes, start, EMU_REGISTERED}};
        seen.locked = msync(host, bytes, MS_INVALIDATE) != 0 && errno == EBUSY;
    }
    Require(!foreign, ACL_ERROR_HOST_MEMORY_ALREADY_REGISTERED, "somebody else has registered it");
    values.registered_bytes += bytes;
    values.mapped_bytes += maps ? bytes : 0;
    ++values.registrations;
    return mapped;
}

// Mapped memory as a kernel finds it. Where a real one would miss the host's bytes, so does this.
Range AsKernelsSeeIt(const Known& known) {
    Require(values.maps_host && values.faulty_kernel != 2, ACL_ERROR_RT_VECTOR_CORE_EXCEPTION,
            "the vector cores cannot reach host memory");
    Range range = known.range;
    const bool isElsewhere = values.moved_pages > (known.locked ? 1 : 0) ||
                             (values.chip == 3 && range.host % kA3MappingAlignment);
    if (isElsewhere || values.stale_cache == 1) {
        if (known.copy.empty()) {
            const auto* host = reinterpret_cast<const uint8_t*>(range.host);
            known.copy.assign(host, host + (range.end - range.start));
        }
        (isElsewhere ? range.host : range.cached) = Number(known.copy.data());
    }
    return range;
}

}  // namespace

Range KernelRange(int32_t device, uint64_t address, uint64_t bytes) {
    std::lock_guard lock(mutex);
    const bool mapped = address >= kFirstMappedAddress;
    const Known* known = Containing(mapped ? byMappedAddress : byHostAddress, address);
    Require(known && known->range.Holds(address, bytes), ACL_ERROR_RT_VECTOR_CORE_EXCEPTION,
            "a kernel reached outside every known allocation");
    Require(mapped || known->range.kind == EMU_DEVICE, ACL_ERROR_RT_VECTOR_CORE_EXCEPTION,
            "a kernel may touch host memory only through its mapped address");
    Require(mapped || known->range.device == device, ACL_ERROR_RT_VECTOR_CORE_EXCEPTION,
            "a kernel reached into another device's memory");
    return mapped ? AsKernelsSeeIt(*known) : known->range;
}

}  // namespace emu

using namespace emu;

void emu_declare(void* start, uint64_t bytes, int32_t device) {
    const uint64_t at = Number(start);
    const Range range{at, at + bytes, at, device < 0 ? EMU_PINNED : EMU_DEVICE, device};
    std::lock_guard lock(mutex);
    DropForeign(range.start, range.end);
    auto [entry, fresh] = byHostAddress.try_emplace(at, Known{range});
    if (!fresh) {
        entry->second.range.end = std::max(entry->second.range.end, range.end);
        ++entry->second.declarations;
    }
}

void emu_forget(void* start) {
    std::lock_guard lock(mutex);
    auto entry = byHostAddress.find(Number(start));
    if (entry != byHostAddress.end() && --entry->second.declarations == 0) {
        byHostAddress.erase(entry);
    }
}

int32_t emu_kind_of(const void* address) {
    std::lock_guard lock(mutex);
    const Known* known = Containing(byHostAddress, Number(address));
    return known ? known->range.kind : int32_t{EMU_PAGEABLE};
}

aclError aclrtMalloc(void** address, size_t bytes, aclrtMemMallocPolicy) {
    return Status([&] { Allocate(address, bytes, CurrentDevice()); });
}

aclError aclrtFree(void* address) {
    return Status([&] { Release(address, EMU_DEVICE); });
}

aclError aclrtMallocHost(void** address, size_t bytes) {
    return Status([&] {
        CurrentDevice();
        Allocate(address, bytes, -1);
    });
}

aclError aclrtFreeHost(void* address) {
    return Status([&] { Release(address, EMU_PINNED); });
}

aclError aclrtHostRegister(void* host, uint64_t bytes, aclrtHostRegisterType, void** mapped) {
    return Status([&] { *mapped = reinterpret_cast<void*>(Register(host, bytes, true)); });
}

aclError aclrtHostRegisterV2(void* host, uint64_t bytes, uint32_t flags) {
    return Status([&] {
        Require(!values.old_runtime, ACL_ERROR_RT_FEATURE_NOT_SUPPORT, "the driver is too old");
        Require(flags == ACL_HOST_REG_MAPPED || flags == ACL_HOST_REG_PINNED,
                ACL_ERROR_RT_DRV_INTERNAL_ERROR, "newer drivers may refuse PINNED beside MAPPED");
        Register(host, bytes, flags == ACL_HOST_REG_MAPPED);
    });
}

aclError aclrtHostMemMapCapabilities(uint32_t, aclrtHacType user,
                                     aclrtHostMemMapCapability* capability) {
    return Status([&] {
        Require(!values.old_runtime, ACL_ERROR_RT_FEATURE_NOT_SUPPORT, "the driver is too old");
        Require(user == ACL_RT_HAC_TYPE_AIV, ACL_ERROR_RT_PARAM_INVALID, "only AIV is emulated");
        *capability =
            values.maps_host ? ACL_RT_HOST_MEM_MAP_SUPPORTED : ACL_RT_HOST_MEM_MAP_NOT_SUPPORTED;
    });
}

aclError aclrtHostGetDevicePointer(void* host, void** mapped, uint32_t) {
    return Status([&] {
        CurrentDevice();
        Require(!values.old_runtime, ACL_ERROR_RT_FEATURE_NOT_SUPPORT, "the driver is too old");
        std::lock_guard lock(mutex);
        const Known* known = Containing(byHostAddress, Number(host));
        Require(known && known->mapped, ACL_ERROR_HOST_MEMORY_NOT_REGISTERED, "not registered");
        *mapped = reinterpret_cast<void*>(known->mapped + (Number(host) - known->range.start));
    });
}

aclError aclrtHostUnregister(void* host) {
    return Status([&] {
        CurrentDevice();
        RequireNoCapture();
        std::lock_guard lock(mutex);
        auto entry = byHostAddress.find(Number(host));
        Require(entry != byHostAddress.end() && entry->second.range.kind == EMU_REGISTERED &&
                    !entry->second.foreign,
                ACL_ERROR_HOST_MEMORY_NOT_REGISTERED, "not registered");
        const int64_t bytes = entry->second.range.end - entry->second.range.start;
        values.registered_bytes -= bytes;
        values.mapped_bytes -= entry->second.mapped ? bytes : 0;
        byMappedAddress.erase(entry->second.mapped);
        byHostAddress.erase(entry);
    });
}

aclError aclrtMemcpyAsync(void* target, size_t capacity, const void* source, size_t bytes,
                          aclrtMemcpyKind kind, aclrtStream stream) {
    return Status([&] {
        const int32_t device = CurrentDevice();
        Require(bytes <= capacity, ACL_ERROR_RT_PARAM_INVALID, "a DMA is larger than its target");
        bool blocks = false;
        const int32_t hostMemory = CheckDma(device, target, source, bytes, kind, &blocks);
        const bool isControlData = hostMemory == EMU_PAGEABLE && bytes <= kMaxControlBytes;
        const bool move = !values.no_bytes || isControlData;
        Submit(stream, ACL_ERROR_RT_SYS_DMA, [=] {
            bool unused;
            Require(CheckDma(device, target, source, bytes, kind, &unused) == hostMemory,
                    ACL_ERROR_RT_SYS_DMA, "host memory was released under a queued DMA");
            if (move) {
                std::memmove(target, source, bytes);
            }
        });
        LogDma({bytes, kind, hostMemory});
        values.blocking_copies += blocks;
        if (hostMemory == EMU_PAGEABLE) {
            Drain(stream);
        }
    });
}

aclError emu_memcpy_batch(void* const* targets, const void* const* sources, const uint64_t* bytes,
                          uint64_t count, aclrtMemcpyKind kind, aclrtStream stream) {
    aclError status = ACL_SUCCESS;
    for (uint64_t i = 0; i < count && status == ACL_SUCCESS; ++i) {
        status = aclrtMemcpyAsync(targets[i], bytes[i], sources[i], bytes[i], kind, stream);
    }
    return status;
}
