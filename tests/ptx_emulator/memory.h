// Loads, stores, atomics and cp.async. An address comes as two operands, a base and an offset.
#pragma once
#include "arithmetic.h"

enum Space { GLOBAL, PARAMETER, SHARED, SHARED_BY_CTA, LOCAL };

inline u64 address_at(Warp& warp, const Operands& x, int at, int lane) {
  return warp[x[at]][lane] + warp[x[at + 1]][lane];
}

struct Transfer {
  Space space;
  Type type;
  int count, size;

  explicit Transfer(Words& words) : type(words.type()) {
    space = Space(words.one_of({"global", "param", "shared", "shared::cta", "local"}));
    count = 1 << (1 + words.choose({"v2", "v4", "v8"})), size = count * type.bytes();
  }

  bool is_shared() const { return space == SHARED || space == SHARED_BY_CTA; }

  u8* unshared(Warp& warp, u64 address, int lane) const {
    if (space == PARAMETER) address = warp.block.parameters + u32(address);
    if (space != LOCAL) return warp.block.global(address, size, size);
    const size_t each = warp.local.size() / 32;
    require(u64(u32(address)) + size <= each, "reaches outside local memory");
    return &warp.local[lane * each + u32(address)];
  }

  void read(Warp& warp, u64 address, int lane, u8* data) const {
    if (is_shared()) return warp.block.read_shared(data, address, size, warp.now(), warp.clock);
    memcpy(data, unshared(warp, address, lane), size);
  }

  void write(Warp& warp, u64 address, int lane, const u8* data) const {
    if (is_shared()) return warp.block.write_shared(address, data, size, warp.now(), warp.clock);
    memcpy(unshared(warp, address, lane), data, size);
  }

  u64 element(const u8* data, int n) const {
    u64 bits = 0;
    return memcpy(&bits, data + n * type.bytes(), type.bytes()), type.extended(bits);
  }

  void set_element(u8* data, int n, u64 bits) const { memcpy(data + n * type.bytes(), &bits, type.bytes()); }
};

inline Step parameter_address(Words& words) {
  words.need({"param", "u64"});
  return [](Warp& warp, Lanes lanes, const Operands& x) {
    EACH_LANE(lanes) warp[x[0]][lane] = warp.block.parameters + warp[x[1]][lane];
    return DONE;
  };
}

inline Step load(Words& words) {
  words.take("nc");
  return [transfer = Transfer(words)](Warp& warp, Lanes lanes, const Operands& x) {
    EACH_LANE(lanes) {
      u8 data[64];
      transfer.read(warp, address_at(warp, x, transfer.count, lane), lane, data);
      for (int n = 0; n < transfer.count; n++) warp[x[n]][lane] = transfer.element(data, n);
    }
    return DONE;
  };
}

inline Step store(Words& words) {
  return [transfer = Transfer(words)](Warp& warp, Lanes lanes, const Operands& x) {
    EACH_LANE(lanes) {
      u8 data[64];
      for (int n = 0; n < transfer.count; n++) transfer.set_element(data, n, warp[x[2 + n]][lane]);
      transfer.write(warp, address_at(warp, x, 0, lane), lane, data);
    }
    return DONE;
  };
}

inline u64 atomic_sum(Type type, u64 a, u64 b) {
  type.flushes = type.bits == 32;
  return type.is_float() ? type.rounded(type.value(a) + type.value(b)) : a + b;
}

// `atom` and `red`, of which the second has no results.
inline Step atomic_add(Words& words, int results) {
  words.need({"add", "gpu"}), words.choose({"relaxed", "acq_rel"});
  const Transfer transfer(words);
  if (transfer.space != GLOBAL) return nullptr;
  return [=](Warp& warp, Lanes lanes, const Operands& x) {
    EACH_LANE(lanes) {
      u8* data = transfer.unshared(warp, address_at(warp, x, results, lane), lane);
      for (int n = 0; n < transfer.count; n++) {
        const u64 old = transfer.element(data, n);
        transfer.set_element(data, n, atomic_sum(transfer.type, old, warp[x[results + 2 + n]][lane]));
        if (results) warp[x[n]][lane] = old;
      }
    }
    return DONE;
  };
}

// Leaves the newest `running` groups of an agent unfinished.
inline void await_groups(Warp& warp, int agent, u32 committed, u32 running) {
  if (committed > running) warp.clock[agent] = std::max(warp.clock[agent], committed - running);
}

// The commit or the wait of the groups that `committed` counts, if the words are either.
inline Step group_step(Words& words, int first_agent, u32 Warp::* committed) {
  if (words.take("commit_group")) return [=](Warp& warp, Lanes, const Operands&) { return ++(warp.*committed), DONE; };
  if (!words.take("wait_group")) return nullptr;
  return [=](Warp& warp, Lanes, const Operands& x) {
    return await_groups(warp, first_agent + warp.index, warp.*committed, warp[x[0]][0]), DONE;
  };
}

inline Step asynchronous_copy(Words& words) {
  if (Step step = group_step(words, COPIES, &Warp::copies)) return step;
  words.one_of({"ca", "cg"}), words.need({"shared", "global"});
  return [](Warp& warp, Lanes lanes, const Operands& x) {
    EACH_LANE(lanes) {
      const u32 size = warp[x[4]][lane], given = warp[x.back()][lane];
      require(given <= size && size <= 16, "copies more than it has room for");
      u8 data[16] = {};
      if (given) memcpy(data, warp.block.global(address_at(warp, x, 2, lane), given, size), given);
      const Access access{COPIES + warp.index, warp.copies + 1};
      warp.block.write_shared(address_at(warp, x, 0, lane), data, size, access, warp.clock);
    }
    return DONE;
  };
}
