// Finds races on shared memory by vector clocks, so in whatever order the warps happen to run.
//
// An asynchronous operation takes effect at once, but as the work of an agent of its own. A warp learns of that work
// only from the wait that the operation asks for. So a missing wait is a race, like a missing barrier.
#pragma once
#include <string>
#include <vector>

#include "numbers.h"

constexpr int MOST_WARPS = 16;
// The first agent of each kind. The time of FENCED + n says which of warp n's writes the async proxy can see.
enum Agents {
  WARPS = 0,
  PRODUCTS = 16,
  TMA_STORES = 32,
  READERS = 48,
  COPIES = 48,
  FENCED = 64,
  TMA_LOADS = 80,
  AGENTS = 144
};

struct Clock {
  u32 times[AGENTS] = {};
  u32& operator[](int agent) { return times[agent]; }
  void learn(const Clock& other) {
    for (int n = 0; n < AGENTS; n++) times[n] = times[n] < other.times[n] ? other.times[n] : times[n];
  }
};

struct Access {
  int agent;
  u32 time;
};

class Races {
  struct Byte {
    Access written;
    u64 readers;
  };
  std::vector<Byte> bytes;
  std::vector<u32> read_at[READERS];

  static std::string name(int agent) {
    const char* kinds[] = {"warp ", "a wgmma of warpgroup ", "a TMA store of warp ", "a cp.async of warp "};
    return agent >= TMA_LOADS ? "a TMA load" : kinds[agent / MOST_WARPS] + std::to_string(agent % MOST_WARPS);
  }

  void report(const char* what, int agent, u32 address) {
    if (found.empty()) found = what + name(agent) + ", at shared address " + std::to_string(address);
  }

 public:
  std::string found;

  void forget(size_t size) { bytes.assign(size, {}); }

  void read(Access access, Clock& known, u32 address, int size) {
    auto& times = read_at[access.agent];
    times.resize(bytes.size());
    for (u32 at = address; at < address + size; at++) {
      const auto [writer, time] = bytes[at].written;
      if (time > known[writer]) report("races with a write by ", writer, at);
      if (access.agent >= PRODUCTS && writer < PRODUCTS && time > known[FENCED + writer])
        report("needs a fence.proxy.async after a write by ", writer, at);
      bytes[at].readers |= u64(1) << access.agent, times[at] = access.time;
    }
  }

  // Triton lets all warps that hold a value store it, so a write that changes nothing races with nothing.
  void write(Access access, Clock& known, u32 address, int size, bool changes) {
    for (u32 at = address; at < address + size; at++) {
      Byte& byte = bytes[at];
      if (changes) {
        if (byte.written.time > known[byte.written.agent]) report("races with a write by ", byte.written.agent, at);
        for (; byte.readers; byte.readers &= byte.readers - 1)
          if (int reader = __builtin_ctzll(byte.readers); read_at[reader][at] > known[reader])
            report("races with a read by ", reader, at);
      }
      byte.written = access;
    }
  }
};
