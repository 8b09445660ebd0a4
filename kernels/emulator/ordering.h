// Strict mode's account of what is known to have finished before what. The emulator runs every
// copy at once, so a race cannot show in the bytes; it shows here.
#pragma once

#include <algorithm>
#include <array>
#include <map>
#include <vector>

#include "state.h"
#include "vector_core.h"

namespace emu {

constexpr uint32_t kUbUnit = 32;

inline void Rule(bool holds, const char* broken) {
    Require(holds, ACL_ERROR_RT_VECTOR_CORE_EXCEPTION, broken);
}

// For each pipe of a core, a number of its operations.
using Clock = std::array<uint64_t, kAllPipes>;

// The pipes of one core.
class Pipes {
public:
    // Starts an operation, and returns its number.
    uint64_t Issue(Pipe pipe) {
        if (pipe == kScalar) {  // the only pipe that keeps its own order
            finished_[kScalar][kScalar] = issued_[kScalar];
        }
        return ++issued_[pipe];
    }

    // Whether operation `number` of pipe `other` ends before the next one of `pipe` starts.
    bool Follows(Pipe pipe, Pipe other, uint64_t number) const {
        // The scalar pipe issues all operations, so what it has waited for precedes them all.
        return number <= finished_[pipe][other] ||
               (other != kScalar && number <= finished_[kScalar][other]);
    }

    // What a flag that `pipe` sets now tells the pipe that waits for it.
    Clock Signal(Pipe pipe) const {
        Clock clock = finished_[pipe];
        clock[pipe] = issued_[pipe];
        return clock;
    }

    void Await(Pipe pipe, const Clock& signal) {
        for (size_t other = 0; other < signal.size(); ++other) {
            finished_[pipe][other] = std::max(finished_[pipe][other], signal[other]);
        }
    }

    void Barrier(Pipe pipe) {
        if (pipe == kAllPipes) {
            finished_.fill(issued_);
        } else {
            Await(pipe, Signal(pipe));
        }
    }

    // Checks and notes that the operation just issued touches these bytes of the Unified Buffer.
    void TouchLocal(Pipe pipe, uint64_t start, uint64_t bytes) {
        const uint64_t end = (start + bytes + kUbUnit - 1) / kUbUnit;
        touched_.resize(std::max<uint64_t>(touched_.size(), end));
        for (uint64_t unit = start / kUbUnit; unit < end; ++unit) {
            Clock& last = touched_[unit];
            if (pipe == kCopyIn) {
                Rule(Follows(pipe, kCopyOut, last[kCopyOut]) &&
                         Follows(pipe, kScalar, last[kScalar]),
                     "a copy into the Unified Buffer is not ordered after earlier reads");
                Rule(Follows(pipe, kCopyIn, last[kCopyIn]),
                     "unordered copies into the Unified Buffer overlap");
            } else {
                Rule(Follows(pipe, kCopyIn, last[kCopyIn]),
                     "a read of the Unified Buffer is not ordered after the copy into it");
            }
            last[pipe] = issued_[pipe];
        }
    }

private:
    Clock issued_{};
    std::array<Clock, kAllPipes> finished_{};
    std::vector<Clock> touched_;  // the last operation of each pipe on each unit
};

// What the cores of one launch have written to global memory.
class GlobalWrites {
public:
    void Add(uint64_t start, uint64_t end, int64_t core, uint64_t number, const Pipes& pipes) {
        auto next = writes_.upper_bound(start);
        if (next != writes_.begin() && std::prev(next)->second.end > start) {
            --next;
        }
        while (next != writes_.end() && next->first < end) {
            const auto [oldStart, old] = *next;
            Rule(old.core == core, "two cores write the same global memory");
            Rule(pipes.Follows(kCopyOut, kCopyOut, old.number),
                 "unordered copies to global memory overlap");
            next = writes_.erase(next);
            if (oldStart < start) {
                writes_[oldStart] = {start, core, old.number};
            }
            if (old.end > end) {
                writes_[end] = old;
            }
        }
        writes_[start] = {end, core, number};
    }

private:
    struct Write {
        uint64_t end;
        int64_t core;
        uint64_t number;
    };
    std::map<uint64_t, Write> writes_;
};

}  // namespace emu
