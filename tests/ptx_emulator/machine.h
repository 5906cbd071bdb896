// The state of a block and of its warps, and the form of an instruction.
#pragma once
#include <functional>
#include <map>

#include "races.h"

using Lanes = u32;
constexpr Lanes ALL_LANES = -1;
#define EACH_LANE(lanes) for (Lanes left = lanes, lane; left && (lane = __builtin_ctz(left), true); left &= left - 1)

struct Fault {
  std::string what;
};

inline void require(bool holds, const char* otherwise) {
  if (!holds) throw Fault{otherwise};
}

// The registers that parsing.py numbers first.
enum Special { SINK, THREAD, LANE, BLOCK, GRID = BLOCK + 3 };
// A card keeps the first kilobyte of shared memory for itself.
constexpr u32 SHARED_START = 1024;

struct Span {
  u64 start, end;
};

struct Barrier {
  int arrived = 0, phase = 0;
  Clock gathered, released;
  void complete() { arrived = 0, phase++, released = gathered; }
};

struct MemoryBarrier : Barrier {
  int count = 0, agent = 0;
  i64 bytes_due = 0;
  u32 last_load = 0;
  Access load() { return {agent, gathered[agent] + 1}; }
};

struct Block;

struct Warp {
  struct Path {
    int at;
    Lanes lanes;
  };
  Block& block;
  int index;
  std::vector<u64> registers;
  std::vector<u8> local;
  std::vector<Path> paths;  // of lanes that have diverged; none once all have returned
  Clock clock;
  int awaited_phase, register_limit;
  u32 products, copies, tma_stores;                      // groups that are committed
  std::vector<u32> written_by_product, read_by_product;  // for each register, the last group that does so

  u64* operator[](int number) { return &registers[32 * number]; }
  Access now() { return {index, clock[index]}; }
  int product_agent() const { return PRODUCTS + index / 4; }
  void release(Clock& into) { into.learn(clock), clock[index]++; }
};

struct Block {
  u64 parameters;
  std::vector<Span> tensors;
  std::vector<Warp> warps;
  std::vector<u8> shared;
  Barrier barriers[16];
  std::map<u32, MemoryBarrier> memory_barriers;
  Races races;
  int spare_registers;
  u64 events = 0;  // which may end some warp's wait

  u8* global(u64 address, u64 size, u64 alignment) {
    require(address % alignment == 0, "has a misaligned global address");
    for (auto [start, end] : tensors)
      if (start <= address && address < end && size <= end - address) return (u8*)address;
    throw Fault{"reaches outside the tensors of the launch"};
  }

  u8* in_shared(u32 address, u32 size, u32 alignment) {
    require(address % alignment == 0, "has a misaligned shared address");
    require(address >= SHARED_START && u64(address) + size <= shared.size(), "reaches outside shared memory");
    return &shared[address];
  }

  void read_shared(void* to, u32 address, int size, Access access, Clock& known) {
    memcpy(to, in_shared(address, size, size), size);
    races.read(access, known, address, size);
  }

  void write_shared(u32 address, const void* from, int size, Access access, Clock& known) {
    u8* to = in_shared(address, size, size);
    races.write(access, known, address, size, access.agent >= TMA_LOADS || memcmp(to, from, size));
    memcpy(to, from, size);
  }
};

// A step that cannot finish yet returns WAIT, and is tried again.
enum Outcome { DONE, WAIT };
using Operands = std::vector<int>;
using Step = std::function<Outcome(Warp&, Lanes, const Operands&)>;

// The words of an opcode. Decoding takes those that it understands, and an instruction with any left is unknown.
struct Words {
  std::string name;
  std::vector<std::string> rest;

  bool take(const std::string& word) {
    for (size_t at = 0; at < rest.size(); at++)
      if (rest[at] == word) return rest.erase(rest.begin() + at), true;
    return false;
  }

  // The position of the first that is there, or -1.
  int choose(std::initializer_list<const char*> words) {
    for (auto& word : words)
      if (take(word)) return &word - words.begin();
    return -1;
  }

  int one_of(std::initializer_list<const char*> words) {
    const int found = choose(words);
    return require(found >= 0, "is unknown"), found;
  }

  void need(std::initializer_list<const char*> words) {
    for (auto word : words) one_of({word});
  }

  Type type() {
    static const std::pair<const char*, Type> others[] = {
        {"pred", {Type::UNSIGNED, 1}},     {"f16", {Type::FLOAT, 16}},   {"f32", {Type::FLOAT, 32}},
        {"f64", {Type::FLOAT, 64}},        {"bf16", {Type::BFLOAT, 16}}, {"f16x2", {Type::FLOAT, 16, 2}},
        {"bf16x2", {Type::BFLOAT, 16, 2}}, {"tf32", {Type::TFLOAT, 32}}, {"s16x2", {Type::SIGNED, 16, 2}},
        {"u16x2", {Type::UNSIGNED, 16, 2}}};
    for (std::string word : rest) {
      for (auto& [name, type] : others)
        if (word == name) return take(word), type;
      const int bits = atoi(word.c_str() + 1);
      if (strchr("bus", word[0]) && word.substr(1) == std::to_string(bits) && bits <= 64)
        return take(word), Type{word[0] == 's' ? Type::SIGNED : Type::UNSIGNED, bits};
    }
    throw Fault{"is unknown"};
  }
};

template <class Rule, size_t size>
Rule rule_for(const std::string& name, const std::pair<const char*, Rule> (&table)[size]) {
  for (auto& [key, rule] : table)
    if (name == key) return rule;
  return nullptr;
}
