// Barriers, fences and the pool of registers, and the exchanges among the lanes of a warp.
#pragma once
#include "memory.h"

inline Outcome nothing(Warp&, Lanes, const Operands&) { return DONE; }

inline Step barrier(Words& words) {
  words.need({"sync"});
  if (words.take("warp")) return nothing;
  return [](Warp& warp, Lanes, const Operands& x) {
    Block& block = warp.block;
    require(u32(warp[x[0]][0]) < 16, "names no barrier");
    Barrier& barrier = block.barriers[u32(warp[x[0]][0])];
    if (warp.awaited_phase < 0)
      warp.awaited_phase = barrier.phase, barrier.arrived++, warp.release(barrier.gathered), block.events++;
    if (warp.awaited_phase == barrier.phase) {
      int expected = 0;
      for (Warp& other : block.warps) expected += !other.paths.empty();
      if (barrier.arrived < (x.size() > 1 ? int(warp[x[1]][0]) / 32 : expected)) return WAIT;
      barrier.complete(), barrier.gathered = {};  // other warps may use it next
    }
    return warp.clock.learn(barrier.released), warp.awaited_phase = -1, DONE;
  };
}

inline MemoryBarrier& memory_barrier_at(Warp& warp, u32 address) {
  const auto found = warp.block.memory_barriers.find(address);
  require(found != warp.block.memory_barriers.end() && found->second.count, "uses an mbarrier that is not initialised");
  warp.block.races.read(warp.now(), warp.clock, address, 8);
  return found->second;
}

inline void complete_if_due(MemoryBarrier& barrier) {
  require(barrier.arrived <= barrier.count, "arrives at an mbarrier that expects nobody");
  if (barrier.arrived == barrier.count && !barrier.bytes_due) barrier.gathered[barrier.agent]++, barrier.complete();
}

inline void reset_memory_barrier(Warp& warp, u32 address, int count) {
  auto& barriers = warp.block.memory_barriers;
  MemoryBarrier& barrier = barriers[address];
  if (!barrier.agent) barrier.agent = TMA_LOADS + barriers.size() - 1;
  require(barrier.agent < AGENTS, "makes more mbarriers than the emulator has clocks for");
  memset(warp.block.in_shared(address, 8, 8), 0xff, 8);
  warp.block.races.write(warp.now(), warp.clock, address, 8, true);
  barrier.count = count, barrier.arrived = barrier.phase = barrier.bytes_due = 0, barrier.released = {};
}

inline Step memory_barrier(Words& words) {
  words.one_of({"shared", "shared::cta"}), words.need({"b64"});
  if (words.choose({"init", "inval"}) >= 0)
    return [](Warp& warp, Lanes lanes, const Operands& x) {
      EACH_LANE(lanes) reset_memory_barrier(warp, address_at(warp, x, 0, lane), x.size() > 2 ? warp[x[2]][lane] : 0);
      return DONE;
    };
  if (words.take("arrive"))
    return [expects = words.take("expect_tx")](Warp& warp, Lanes lanes, const Operands& x) {
      require(x[0] == SINK, "is unknown");
      EACH_LANE(lanes) {
        MemoryBarrier& barrier = memory_barrier_at(warp, address_at(warp, x, 1, lane));
        const u32 number = x.size() > 3 ? warp[x[3]][lane] : 1;
        barrier.bytes_due += expects ? number : 0, barrier.arrived += expects ? 1 : number;
        warp.release(barrier.gathered), complete_if_due(barrier);
      }
      return DONE;
    };
  words.need({"try_wait", "parity"});  // which Triton only ever repeats until it succeeds
  return [](Warp& warp, Lanes lanes, const Operands& x) {
    EACH_LANE(lanes) {
      MemoryBarrier& barrier = memory_barrier_at(warp, address_at(warp, x, 1, lane));
      require(u32(warp[x[3]][lane]) < 2, "has a parity that is neither 0 nor 1");
      if (barrier.phase % 2 == int(warp[x[3]][lane])) return WAIT;
      warp.clock.learn(barrier.released), warp[x[0]][lane] = 1;
    }
    return DONE;
  };
}

inline Step fence(Words& words) {
  words.need({"proxy", "async"}), words.take("shared::cta");
  return [](Warp& warp, Lanes, const Operands&) {
    for (int n = 0; n < MOST_WARPS; n++) warp.clock[FENCED + n] = warp.clock[n];
    return warp.clock[warp.index]++, DONE;
  };
}

inline Step register_limit(Words& words) {
  words.need({"sync", "aligned", "u32"});
  return [grows = words.one_of({"dec", "inc"})](Warp& warp, Lanes, const Operands& x) {
    const int more = int(warp[x[0]][0]) - warp.register_limit;
    require(grows ? more >= 0 : more <= 0, "moves the limit the other way");
    if (more > warp.block.spare_registers) return WAIT;
    return warp.block.spare_registers -= more, warp.register_limit += more, DONE;
  };
}

inline void require_whole_warp(Warp& warp, Lanes lanes, const Operands& x) {
  require(lanes == ALL_LANES && Lanes(warp[x.back()][0]) == ALL_LANES, "is unknown for a part of a warp");
}

inline Step shuffle(Words& words, int results) {
  enum { UP, DOWN, BUTTERFLY, INDEX };
  words.need({"sync", "b32"});
  return [=, mode = words.one_of({"up", "down", "bfly", "idx"})](Warp& warp, Lanes lanes, const Operands& x) {
    require_whole_warp(warp, lanes, x);
    u64 given[32];
    memcpy(given, warp[x[results]], sizeof given);
    for (int lane = 0; lane < 32; lane++) {
      const int b = warp[x[results + 1]][lane] & 31, c = warp[x[results + 2]][lane], segment = c >> 8 & 31;
      const int first = lane & segment, bound = first | (c & 31 & ~segment);
      const int sources[] = {lane - b, lane + b, lane ^ b, first | (b & ~segment)}, source = sources[mode];
      const bool is_inside = mode == UP ? source >= bound : source <= bound;
      warp[x[0]][lane] = given[is_inside ? source : lane];
      if (results == 2) warp[x[1]][lane] = is_inside;
    }
    return DONE;
  };
}

inline Step reduction(Words& words) {
  words.need({"sync"});
  const Type type = words.type();
  const char* names[] = {"add", "min", "max", "and", "or", "xor"};
  const IntegerRule rule = rule_for(names[words.one_of({"add", "min", "max", "and", "or", "xor"})], INTEGER_RULES);
  return [=](Warp& warp, Lanes lanes, const Operands& x) {
    require_whole_warp(warp, lanes, x);
    u64 total = type.extended(warp[x[1]][0]);
    for (int lane = 1; lane < 32; lane++) total = rule(type, total, type.extended(warp[x[1]][lane]), 0, 0, 0);
    EACH_LANE(lanes) warp[x[0]][lane] = total;
    return DONE;
  };
}

inline Step vote(Words& words) {
  words.need({"sync", "any", "pred"});
  return [](Warp& warp, Lanes lanes, const Operands& x) {
    require_whole_warp(warp, lanes, x);
    u64 any = 0;
    EACH_LANE(lanes) any |= warp[x[1]][lane] & 1;
    EACH_LANE(lanes) warp[x[0]][lane] = any;
    return DONE;
  };
}

inline Step election(Words& words) {
  words.need({"sync"});
  return [](Warp& warp, Lanes lanes, const Operands& x) {
    require_whole_warp(warp, lanes, x);
    EACH_LANE(lanes) warp[x[0]][lane] = 0, warp[x[1]][lane] = lane == 0;
    return DONE;
  };
}
