// Streams and events. Work stays queued until something waits for it or keeps polling it, so that a
// missing wait shows as wrong bytes.
#include <condition_variable>
#include <deque>
#include <map>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

#include "state.h"

namespace emu {
namespace {

using Lock = std::unique_lock<std::mutex>;
struct Stream;

// One recording of an event.
struct Mark {
    std::shared_ptr<Stream> stream;
    uint64_t position = 0;  // reached once the stream has finished this many tasks
    int64_t queries = 0;
};

struct Task {
    enum Kind { kSubmission, kCallback, kRecord, kWait } kind;
    std::function<void()> work;
    std::shared_ptr<Mark> mark;
};

struct Stream {
    int32_t device = 0;
    std::deque<Task> tasks;
    uint64_t queued = 0, finished = 0;
    std::thread::id runner;  // of the task that is running, if any
};

// Handles are never reused, so that a stale one is an error and not somebody else's stream.
auto& streams = *new std::map<aclrtStream, std::shared_ptr<Stream>>;
auto& events = *new std::map<aclrtEvent, std::shared_ptr<Mark>>;
auto& faults = *new std::map<int32_t, Error>;  // by device: the first, which never goes away
auto& taskFinished = *new std::condition_variable;
uintptr_t nextHandle = 0x1000;

void* NewHandle() { return reinterpret_cast<void*>(nextHandle += 16); }

std::shared_ptr<Stream> FindStream(aclrtStream handle) {
    auto found = streams.find(handle);
    Require(found != streams.end(), ACL_ERROR_RT_PARAM_INVALID, "there is no such stream");
    return found->second;
}

std::shared_ptr<Stream> OwnStream(aclrtStream handle) {
    const int32_t device = CurrentDevice();
    auto stream = FindStream(handle);
    Require(stream->device == device, ACL_ERROR_RT_STREAM_CONTEXT,
            "the stream belongs to another device");
    return stream;
}

std::shared_ptr<Mark>& FindEvent(aclrtEvent handle) {
    auto found = events.find(handle);
    Require(found != events.end(), ACL_ERROR_RT_PARAM_INVALID, "there is no such event");
    return found->second;
}

void Push(Stream& stream, Task task) {
    stream.tasks.push_back(std::move(task));
    ++stream.queued;
    ++values.queued;
}

void RunUntil(Lock& lock, Stream& stream, uint64_t position);

void RunTask(Lock& lock, Stream& stream, Task task) {
    if (task.kind == Task::kWait) {
        RunUntil(lock, *task.mark->stream, task.mark->position);
    } else if (task.kind == Task::kCallback ||
               (task.kind == Task::kSubmission && !faults.count(stream.device))) {
        lock.unlock();
        try {
            task.work();
            lock.lock();
        } catch (const Error& error) {
            lock.lock();
            faults.emplace(stream.device, error);
            ++values.faults;
        }
    }
}

void RunUntil(Lock& lock, Stream& stream, uint64_t position) {
    const auto self = std::this_thread::get_id();
    // A callback that waits for its own stream is behind everything that it can wait for.
    while (stream.finished < position && stream.runner != self) {
        if (stream.runner != std::thread::id()) {
            taskFinished.wait(lock);
            continue;
        }
        Task task = std::move(stream.tasks.front());
        stream.tasks.pop_front();
        stream.runner = self;
        RunTask(lock, stream, std::move(task));
        stream.runner = {};
        ++stream.finished;
        --values.queued;
        taskFinished.notify_all();
    }
}

void ThrowFault(int32_t device) {
    if (auto fault = faults.find(device); fault != faults.end()) {
        throw fault->second;
    }
}

// Drains the streams of a device, or of all if it is -1.
void DrainDevice(Lock& lock, int32_t device) {
    std::vector<std::shared_ptr<Stream>> drained;
    for (const auto& entry : streams) {
        if (device < 0 || entry.second->device == device) {
            drained.push_back(entry.second);
        }
    }
    for (const auto& stream : drained) {
        RunUntil(lock, *stream, stream->queued);
    }
}

bool TakeOne(std::atomic<int64_t>& remaining) { return remaining > 0 && remaining-- > 0; }

}  // namespace

void Submit(aclrtStream handle, aclError faultCode, std::function<void()> work) {
    Lock lock(mutex);
    auto stream = OwnStream(handle);
    ThrowFault(stream->device);
    if (!TakeOne(values.fail_after)) {
        Require(!TakeOne(values.reject_copies), ACL_ERROR_RT_STREAM_TASK_FULL,
                "refused on request");
        if (TakeOne(values.fail_copies)) {
            work = [=] { throw Error{faultCode, "failed on request"}; };
        }
    }
    Push(*stream, {Task::kSubmission, std::move(work), nullptr});
}

void Drain(aclrtStream handle) {
    Lock lock(mutex);
    if (handle == nullptr) {
        DrainDevice(lock, -1);
    } else {
        auto stream = FindStream(handle);
        RunUntil(lock, *stream, stream->queued);
        ThrowFault(stream->device);
    }
}

}  // namespace emu

using namespace emu;

void emu_enqueue(aclrtStream stream, void (*callback)(void*), void* argument) {
    Status([&] {
        Lock lock(mutex);
        Push(*FindStream(stream), {Task::kCallback, [=] { callback(argument); }, nullptr});
        ++values.callbacks;
    });
}

aclError emu_drain(aclrtStream stream) {
    return Status([&] { Drain(stream); });
}

void emu_recover() {
    Lock lock(mutex);
    faults.clear();
}

aclError aclrtCreateStream(aclrtStream* handle) {
    return Status([&] {
        auto stream = std::make_shared<Stream>();
        stream->device = CurrentDevice();
        Lock lock(mutex);
        streams[*handle = NewHandle()] = stream;
    });
}

aclError aclrtDestroyStream(aclrtStream handle) {
    return Status([&] {
        Lock lock(mutex);
        auto stream = FindStream(handle);
        RunUntil(lock, *stream, stream->queued);
        streams.erase(handle);
    });
}

aclError aclrtSynchronizeStream(aclrtStream handle) {
    return Status([&] {
        RequireNoCapture();
        Lock lock(mutex);
        auto stream = OwnStream(handle);
        ++values.syncs;
        RunUntil(lock, *stream, stream->queued);
        ThrowFault(stream->device);
    });
}

aclError aclrtSynchronizeDevice() {
    return Status([&] {
        RequireNoCapture();
        Lock lock(mutex);
        ++values.syncs;
        DrainDevice(lock, CurrentDevice());
        ThrowFault(CurrentDevice());
    });
}

aclError aclrtCreateEventExWithFlag(aclrtEvent* event, uint32_t) {
    return Status([&] {
        CurrentDevice();
        Lock lock(mutex);
        events[*event = NewHandle()] = nullptr;
    });
}

aclError aclrtDestroyEvent(aclrtEvent event) {
    return Status([&] {
        Lock lock(mutex);
        FindEvent(event);
        events.erase(event);
    });
}

aclError aclrtRecordEvent(aclrtEvent event, aclrtStream handle) {
    return Status([&] {
        Lock lock(mutex);
        auto stream = OwnStream(handle);
        auto mark = std::make_shared<Mark>(Mark{stream, stream->queued + 1, 0});
        FindEvent(event) = mark;
        Push(*stream, {Task::kRecord, nullptr, mark});
        ++values.records;
    });
}

aclError aclrtStreamWaitEvent(aclrtStream handle, aclrtEvent event) {
    return Status([&] {
        Lock lock(mutex);
        auto stream = OwnStream(handle);
        if (auto mark = FindEvent(event)) {
            Push(*stream, {Task::kWait, nullptr, mark});
        }
        ++values.waits;
    });
}

aclError aclrtSynchronizeEvent(aclrtEvent event) {
    return Status([&] {
        CurrentDevice();
        RequireNoCapture();
        Lock lock(mutex);
        if (auto mark = FindEvent(event)) {
            values.syncs += mark->stream->finished < mark->position;  // only real waits count
            RunUntil(lock, *mark->stream, mark->position);
            ThrowFault(mark->stream->device);
        }
    });
}

aclError aclrtQueryEventStatus(aclrtEvent event, aclrtEventRecordedStatus* status) {
    return Status([&] {
        CurrentDevice();
        RequireNoCapture();
        Lock lock(mutex);
        ++values.queries;
        auto mark = FindEvent(event);
        if (mark && mark->queries++ >= values.patience) {
            RunUntil(lock, *mark->stream, mark->position);
        }
        const bool reached = !mark || mark->stream->finished >= mark->position;
        *status =
            reached ? ACL_EVENT_RECORDED_STATUS_COMPLETE : ACL_EVENT_RECORDED_STATUS_NOT_READY;
    });
}
