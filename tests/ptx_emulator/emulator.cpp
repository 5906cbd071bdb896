// Decodes instructions, and runs a grid: block after block, and in a block each warp until it has to wait.
#include <algorithm>

#include "matrices.h"

struct Instruction {
  enum Kind { PLAIN, MOVE, PRODUCT, BRANCH, RETURN } kind = PLAIN;
  Operands operands;
  int results, guard;
  bool is_negated, is_collective;
  Step step;
};

using Kernel = std::vector<Instruction>;

// As launching.py fills it.
struct Launch {
  u32 grid[3], threads, shared_bytes, local_bytes, register_limit, is_reversed, registers, tensor_count;
  u64 parameters;
  const u64* first_values;  // of each register
  const Span* tensors;
  int instruction, block, warp;  // where a fault is
};

static Step decoded(Words& words, Instruction& instruction) {
  const std::string& name = words.name;
  if (name == "bra" || name == "brx")
    return words.choose({"uni", "idx"}), instruction.kind = Instruction::BRANCH, nothing;
  if (name == "ret") return instruction.kind = Instruction::RETURN, nothing;
  if (name == "cvta") return parameter_address(words);
  if (name == "ld") return load(words);
  if (name == "st") return store(words);
  if (name == "atom" || name == "red") return atomic_add(words, instruction.results);
  if (name == "cp") return words.need({"async"}), words.take("bulk") ? bulk_copy(words) : asynchronous_copy(words);
  if (name == "bar" || name == "barrier") return barrier(words);
  if (name == "mbarrier") return memory_barrier(words);
  if (name == "fence") return fence(words);
  if (name == "setmaxnreg") return register_limit(words);
  if (name == "shfl") return shuffle(words, instruction.results);
  if (name == "redux") return reduction(words);
  if (name == "vote") return vote(words);
  if (name == "elect") return election(words);
  if (name == "ldmatrix" || name == "stmatrix") return matrix_transfer(words);
  if (name == "mma") return warp_product(words);
  if (name == "wgmma") return instruction.kind = Instruction::PRODUCT, warpgroup_product(words);
  if (name == "mov" && instruction.operands.size() == 2) instruction.kind = Instruction::MOVE;
  return arithmetic(words, instruction.results);
}

// A running wgmma owns its registers. LLVM copies sums between blocks of code, and ptxas takes those copies out again.
static Outcome step_beside_products(const Instruction& instruction, Warp& warp, Lanes lanes) {
  const Operands& x = instruction.operands;
  const u32 ended = warp.clock[warp.product_agent()];
  if (instruction.kind == Instruction::MOVE) warp.written_by_product[x[0]] = warp.written_by_product[x[1]];
  else
    for (int operand : x) require(warp.written_by_product[operand] <= ended, "uses the sum of a running wgmma");
  for (int n = 0; n < instruction.results; n++)
    if (warp.read_by_product[x[n]] > ended)
      require(instruction.kind == Instruction::MOVE && !memcmp(warp[x[0]], warp[x[1]], 32 * sizeof(u64)),
              "overwrites a factor of a running wgmma");
  return instruction.step(warp, lanes, x);
}

static void join(Warp& warp, int at, Lanes lanes) {
  for (auto& path : warp.paths)
    if (path.at == at) return void(path.lanes |= lanes);
  if (lanes) warp.paths.push_back({at, lanes});
}

// Of lanes that have diverged the hindmost go first, but those at a collective instruction wait for the others.
static Outcome advance(const Kernel& kernel, Warp& warp, Launch& launch) {
  auto rank = [&](Warp::Path path) { return std::pair(kernel.at(path.at).is_collective, path.at); };
  const auto path =
      std::min_element(warp.paths.begin(), warp.paths.end(), [&](auto a, auto b) { return rank(a) < rank(b); });
  const auto [at, present] = *path;
  const Instruction& instruction = kernel.at(launch.instruction = at);
  const Operands& x = instruction.operands;
  require(!instruction.is_collective || warp.paths.size() == 1, "is reached by a part of a warp");
  Lanes lanes = present;
  if (instruction.guard != SINK)
    EACH_LANE(present) lanes ^= Lanes((warp[instruction.guard][lane] & 1) == instruction.is_negated) << lane;
  if (lanes) {
    const bool is_plain = instruction.kind == Instruction::PRODUCT;
    if ((is_plain ? instruction.step(warp, lanes, x) : step_beside_products(instruction, warp, lanes)) == WAIT)
      return WAIT;
    if (!warp.block.races.found.empty()) throw Fault{warp.block.races.found};
  }
  warp.paths.erase(path);
  join(warp, at + 1, instruction.kind >= Instruction::BRANCH ? present & ~lanes : present);
  if (instruction.kind == Instruction::BRANCH)
    EACH_LANE(lanes) {
      const size_t target = x.size() == 1 ? 0 : 1 + size_t(u32(warp[x[0]][lane]));
      require(target < x.size(), "has no such target");
      join(warp, warp[x[target]][lane], Lanes(1) << lane);
    }
  return warp.block.events++, DONE;
}

static void start_block(Block& block, const Launch& launch) {
  block.shared.assign(SHARED_START + launch.shared_bytes, 0xff);  // a NaN in every type
  block.races.forget(block.shared.size()), block.memory_barriers.clear(), block.spare_registers = 0;
  for (Barrier& barrier : block.barriers) barrier = {};
  for (Warp& warp : block.warps) {
    warp.paths = {{0, ALL_LANES}}, warp.clock = {}, warp.clock[warp.index] = 1;
    warp.awaited_phase = -1, warp.register_limit = launch.register_limit;
    warp.products = warp.copies = warp.tma_stores = 0;
    warp.written_by_product.assign(launch.registers, 0), warp.read_by_product.assign(launch.registers, 0);
    warp.local.assign(32 * launch.local_bytes, 0xff), warp.registers.resize(32 * launch.registers);
    for (u32 n = 0; n < launch.registers; n++) std::fill_n(warp[n], 32, launch.first_values[n]);
    EACH_LANE(ALL_LANES) {
      warp[THREAD][lane] = 32 * warp.index + lane, warp[LANE][lane] = lane;
      for (u32 dim = 0, rest = launch.block; dim < 3; rest /= launch.grid[dim++])
        warp[BLOCK + dim][lane] = rest % launch.grid[dim], warp[GRID + dim][lane] = launch.grid[dim];
    }
  }
}

static void run_block(const Kernel& kernel, Block& block, Launch& launch) {
  const int count = block.warps.size();
  for (bool is_running = true; is_running;) {
    const u64 events = block.events;
    is_running = false;
    for (int n = 0; n < count; n++) {
      Warp& warp = block.warps[launch.is_reversed ? count - 1 - n : n];
      if (!warp.paths.empty()) launch.warp = warp.index;
      while (!warp.paths.empty() && advance(kernel, warp, launch) == DONE) {
      }
      is_running |= !warp.paths.empty();
    }
    require(!is_running || block.events > events, "waits for ever, as do all other warps");
  }
  Clock known;
  for (Warp& warp : block.warps) known.learn(warp.clock);
  for (auto& [address, barrier] : block.memory_barriers)
    require(barrier.last_load <= known[barrier.agent], "ends the block while a TMA load may be running");
}

extern "C" Kernel* new_kernel() { return new Kernel; }
extern "C" void delete_kernel(Kernel* kernel) { delete kernel; }

// An unknown instruction is a fault only once it is reached.
extern "C" void append(Kernel* kernel, const char* opcode, int guard, int is_negated, int results, int count,
                       int* operands) {
  Words words;
  for (const char* word = opcode; *word; word += *word == '.') {
    words.rest.emplace_back(word, strcspn(word, "."));
    word += words.rest.back().size();
  }
  words.name = words.rest[0], words.rest.erase(words.rest.begin());
  Instruction instruction{Instruction::PLAIN, {operands, operands + count}, results, guard, bool(is_negated)};
  instruction.is_collective = strstr(opcode, ".sync") || strstr(opcode, "_group");
  try {
    instruction.step = decoded(words, instruction);
    require(instruction.step && words.rest.empty(), "is unknown");
  } catch (const Fault& fault) {
    instruction.step = [=](Warp&, Lanes, const Operands&) -> Outcome { throw fault; };
  }
  kernel->push_back(instruction);
}

// Returns what went wrong, if anything.
extern "C" const char* run(const Kernel* kernel, Launch* launch) {
  static thread_local std::string message;
  Block block{launch->parameters, {launch->tensors, launch->tensors + launch->tensor_count}};
  for (u32 n = 0; n < launch->threads / 32; n++) block.warps.push_back({block, int(n)});
  try {
    require(block.warps.size() <= MOST_WARPS, "has more warps than the emulator has clocks for");
    const int count = launch->grid[0] * launch->grid[1] * launch->grid[2];
    for (int n = 0; n < count; n++) {
      launch->block = launch->is_reversed ? count - 1 - n : n;
      start_block(block, *launch), run_block(*kernel, block, *launch);
    }
  } catch (const Fault& fault) {
    return (message = fault.what).c_str();
  }
  return nullptr;
}
