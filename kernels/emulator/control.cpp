// Switches, counters, and what each thread remembers.
#include <pthread.h>

#include <algorithm>
#include <cstdlib>
#include <deque>
#include <sstream>
#include <utility>

#include "state.h"

namespace emu {

Values values;
std::mutex mutex;

namespace {

constexpr size_t kDmasKept = 1 << 16;
auto& dmaLog = *new std::deque<emu_dma>;  // never destroyed: threads may outlive the library

thread_local int32_t threadDevice = -1;
thread_local aclmdlRICaptureMode captureMode = ACL_MODEL_RI_CAPTURE_MODE_GLOBAL;
thread_local std::string recentError;

std::atomic<int64_t>* Find(const std::string& wanted) {
#define X(name, initial) \
    if (wanted == #name) return &values.name;
    EMU_SWITCHES(X) EMU_COUNTERS(X) EMU_GAUGES(X)
#undef X
    return nullptr;
}

// A child must not inherit the mutex from a thread that it does not have.
const int atFork =
    pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });

}  // namespace

aclError Report(const Error& error) {
    recentError = error.message;
    return error.code;
}

int32_t CurrentDevice() {
    Require(threadDevice >= 0, ACL_ERROR_RT_CONTEXT_NULL, "this thread has not set a device");
    return threadDevice;
}

void RequireNoCapture() {
    Require(!values.capturing || captureMode == ACL_MODEL_RI_CAPTURE_MODE_RELAXED,
            ACL_ERROR_RT_CAPTURE_MODE_NOT_SUPPORT, "not allowed while a graph is being captured");
}

void LogDma(emu_dma dma) {
    emu_count_copies(static_cast<aclrtMemcpyKind>(dma.kind), 1, dma.bytes);
    std::lock_guard lock(mutex);
    if (dmaLog.size() == kDmasKept) {
        dmaLog.pop_front();
    }
    dmaLog.push_back(dma);
}

}  // namespace emu

using namespace emu;

// A process without the fake torch_npu gets its switches here.
aclError aclInit(const char*) {
    return emu_reset_switches() ? ACL_SUCCESS : ACL_ERROR_RT_PARAM_INVALID;
}

aclError aclrtSetDevice(int32_t device) {
    return Status([&] {
        Require(0 <= device && device < values.devices, ACL_ERROR_RT_INVALID_DEVICEID,
                "there is no such device");
        threadDevice = device;
    });
}

aclError aclrtGetDevice(int32_t* device) {
    return Status([&] { *device = CurrentDevice(); });
}

const char* aclrtGetSocName() {
    if (values.chip == 5) {
        return "Ascend950PR_9599";
    }
    if (values.chip == 3) {
        return values.cores == 40 ? "Ascend910_9372" : "Ascend910_9391";
    }
    return values.cores == 40 ? "Ascend910B3" : "Ascend910B1";
}

// As on hardware, reading the message clears it.
const char* aclGetRecentErrMsg() {
    thread_local std::string returned;
    returned = std::exchange(recentError, "");
    return returned.empty() ? nullptr : returned.c_str();
}

aclError aclmdlRICaptureThreadExchangeMode(aclmdlRICaptureMode* mode) {
    std::swap(*mode, captureMode);
    return ACL_SUCCESS;
}

void emu_count_copies(aclrtMemcpyKind kind, uint64_t copies, uint64_t bytes) {
    values.submissions += copies;
    values.dmas += copies;
    (kind == ACL_MEMCPY_HOST_TO_DEVICE   ? values.h2d_bytes
     : kind == ACL_MEMCPY_DEVICE_TO_HOST ? values.d2h_bytes
                                         : values.d2d_bytes) += bytes;
}

int32_t emu_get(const char* name, int64_t* value) {
    const auto* found = Find(name);
    if (found) {
        *value = *found;
    }
    return found != nullptr;
}

int32_t emu_set(const char* name, int64_t value) {
    auto* found = Find(name);
    if (found) {
        *found = value;
    }
    return found != nullptr;
}

#define X(name, initial) #name " "
const char* emu_switch_names() { return EMU_SWITCHES(X); }
const char* emu_counter_names() { return EMU_COUNTERS(X) EMU_GAUGES(X); }
#undef X

#define X(name, initial) values.name = initial;
void emu_reset_counters() {
    EMU_COUNTERS(X)
    std::lock_guard lock(mutex);
    dmaLog.clear();
}

int32_t emu_reset_switches() {
    EMU_SWITCHES(X)
    const char* given = std::getenv("FAKE_NPU_SWITCHES");
    std::istringstream settings(given ? given : "");
    for (std::string setting; std::getline(settings, setting, ',');) {
        std::istringstream parts(setting);
        std::string name;
        int64_t value;
        if (setting.empty()) {
            continue;
        }
        if (!std::getline(parts, name, '=') || !(parts >> value) || !parts.eof() ||
            !emu_set(name.c_str(), value)) {
            return 0;
        }
    }
    return 1;
}
#undef X

uint64_t emu_dmas(emu_dma* out, uint64_t capacity) {
    std::lock_guard lock(mutex);
    std::copy_n(dmaLog.begin(), std::min<uint64_t>(capacity, dmaLog.size()), out);
    return dmaLog.size();
}
