// Copies of a box between a tensor and shared memory, by the descriptors of the stand-in for libcuda.
#pragma once
#include "../tensor_map.h"
#include "synchronisation.h"

// Lines of `width` bytes trade their pieces of 16, by the bits of the address. A width of 16 changes nothing.
inline u32 swizzled(u32 address, u32 width) { return address ^ (address >> 3 & (width - 16)); }

// Calls `visit` with the shared address of each 16 bytes of the box, and with those of them that the tensor has.
template <class Visit>
void each_piece(Warp& warp, int lane, const Operands& x, int map_at, int rank, u32 start, Visit visit) {
  Map map;
  memcpy(&map, warp.block.global(address_at(warp, x, map_at, lane), sizeof map, 64), sizeof map);
  require(int(map.rank) == rank, "has another rank than its descriptor");
  require(map.type < 10 && !map.fill, "is unknown for a descriptor that rounds, or fills with NaN");
  const i64 width = ELEMENT_BYTES[map.type], line = map.box[0] * width;
  require(!map.swizzle || line == 16 << map.swizzle, "is unknown for lines shorter than their swizzle");
  require(start % 128 == 0, "has a misaligned shared address");
  auto corner = [&](int dim) { return i64(int(warp[x[map_at + 2 + dim]][lane])); };
  require(corner(0) * width % 16 == 0, "starts a box that is not aligned to 16 bytes");
  i64 size = line;
  for (int dim = 1; dim < rank; dim++) size *= map.box[dim];
  for (i64 at = 0; at < size; at += 16) {
    i64 offset = corner(0) * width + at % line, lines = at / line;
    i64 inside = offset < 0 ? 0 : std::max<i64>(0, std::min<i64>(16, map.shape[0] * width - offset));
    for (int dim = 1; dim < rank; lines /= map.box[dim++]) {
      const u64 position = corner(dim) + lines % map.box[dim];
      offset += position * map.strides[dim - 1], inside *= position < map.shape[dim];
    }
    u8* data = inside ? warp.block.global(map.address + offset, inside, 16) : nullptr;
    visit(swizzled(start + at, 16 << map.swizzle), data, inside, map);
  }
}

inline Step tma_load(int rank) {
  return [=](Warp& warp, Lanes lanes, const Operands& x) {
    EACH_LANE(lanes) {
      MemoryBarrier& barrier = memory_barrier_at(warp, address_at(warp, x, 4 + rank, lane));
      each_piece(warp, lane, x, 2, rank, address_at(warp, x, 0, lane), [&](u32 address, u8* data, int size, Map&) {
        u8 piece[16] = {};
        if (size) memcpy(piece, data, size);
        warp.block.write_shared(address, piece, 16, barrier.load(), warp.clock), barrier.bytes_due -= 16;
      });
      barrier.last_load = barrier.load().time, complete_if_due(barrier);
    }
    return DONE;
  };
}

inline Step tma_store(int rank, bool adds) {
  return [=](Warp& warp, Lanes lanes, const Operands& x) {
    EACH_LANE(lanes)
      each_piece(
          warp, lane, x, 0, rank, address_at(warp, x, 2 + rank, lane), [&](u32 address, u8* data, int size, Map& map) {
            u32 piece[4];
            warp.block.read_shared(piece, address, 16, {TMA_STORES + warp.index, warp.tma_stores + 1}, warp.clock);
            require(!adds || map.type == FLOAT32_ELEMENTS, "is unknown for other types than float32");
            for (int n = 0; adds && n < size / 4; n++)
              piece[n] = atomic_sum({Type::FLOAT, 32}, piece[n], ((u32*)data)[n]);
            if (size) memcpy(data, piece, size);
          });
    return DONE;
  };
}

inline Step bulk_copy(Words& words) {
  words.take("read");
  if (Step step = group_step(words, TMA_STORES, &Warp::tma_stores)) return step;
  words.need({"tensor", "global"}), words.one_of({"shared::cta", "shared::cluster"}), words.take("tile");
  const int rank = 1 + words.one_of({"1d", "2d", "3d", "4d", "5d"});
  if (words.take("mbarrier::complete_tx::bytes")) return tma_load(rank);
  words.need({"bulk_group"});
  return tma_store(rank, words.take("reduce") && words.take("add"));
}
