// What a CUtensorMap holds in the stand-in for libcuda. Triton may clear a bit of `reserved`.
#pragma once
#include <stdint.h>

typedef struct {
  uint64_t address, reserved, shape[5], strides[4];
  uint32_t box[5], rank, type, swizzle, fill;
} Map;

// By CUtensorMapDataType.
static const int ELEMENT_BYTES[] = {1, 2, 4, 4, 8, 8, 2, 4, 8, 2, 4, 4, 4}, FLOAT32_ELEMENTS = 7;
