// A libcuda.so.1 that runs nothing itself. It refuses what cuda.h says an H100's driver refuses, shows each launch
// to `on_launch`, and leaves it to `execute`. Contexts belong to threads, as they do in the driver.
#include <cuda.h>
#include <elf.h>
#include <stdlib.h>
#include <string.h>

#include "tensor_map.h"

enum { SHARED_BY_DEFAULT = 48 << 10, SHARED_AT_MOST = 227 << 10, REGISTERS = 64 << 10, PARAMETER_BYTES = 32764 };
// The attributes of a cubin that the driver launches by. Parameters are FAR if they take over 4 KiB in all.
enum { REQUIRED_THREADS = 0x10, PARAMETER = 0x17, FAR_PARAMETER = 0x45, REGISTER_COUNT = 0x2f, WITH_PAYLOAD = 4 };

struct CUfunc_st {
  int registers, threads, dynamic_limit, count, bytes;
  unsigned short offsets[PARAMETER_BYTES / 4], sizes[PARAMETER_BYTES / 4];
};

_Static_assert(sizeof(Map) == sizeof(CUtensorMap), "");

void (*on_launch)(CUfunction, unsigned blocks, CUstream, const char *parameters, int bytes);
void (*execute)(CUfunction, const CUlaunchConfig *, void **parameters);
int encodings;
static _Thread_local CUcontext current;
static _Thread_local const char *broken;

#define REFUSE_UNLESS(rule, error) \
  if (!(rule)) return broken = #rule " does not hold", error
#define REQUIRE(rule) REFUSE_UNLESS(rule, CUDA_ERROR_INVALID_VALUE)
#define REQUIRE_CONTEXT() REFUSE_UNLESS(current != NULL, CUDA_ERROR_INVALID_CONTEXT)

CUresult cuGetErrorString(CUresult error, const char **text) { return *text = broken, CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int *version) { return *version = CUDA_VERSION, CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { return *device = ordinal, CUDA_SUCCESS; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) { return *context = (CUcontext)1, CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext *context) { return *context = current, CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext context) { return current = context, CUDA_SUCCESS; }
CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache config) { return CUDA_SUCCESS; }
CUresult cuModuleUnload(CUmodule module) { return CUDA_SUCCESS; }

// Triton links these, but a launch needs none.
CUresult cuCtxGetDevice(CUdevice *device) { abort(); }
CUresult cuCtxGetLimit(size_t *value, CUlimit limit) { abort(); }
CUresult cuCtxSetLimit(CUlimit limit, size_t value) { abort(); }
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) { abort(); }

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  *value = attribute == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN ? SHARED_AT_MOST : 0;
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr pointer) {
  REQUIRE_CONTEXT();
  REQUIRE(attribute == CU_POINTER_ATTRIBUTE_DEVICE_POINTER);
  return *(CUdeviceptr *)value = pointer, CUDA_SUCCESS;
}

static void read_attributes(CUfunction function, const unsigned char *at, const unsigned char *end) {
  while (at < end) {
    const uint32_t *words = (const uint32_t *)at + 1;
    if (at[1] == REGISTER_COUNT && words[1] > function->registers) function->registers = words[1];
    if (at[1] == REQUIRED_THREADS) function->threads = words[0] * words[1] * words[2];
    if (at[1] == PARAMETER || at[1] == FAR_PARAMETER) {
      int ordinal = words[1] & 0xffff, offset = words[1] >> 16;
      int size = at[1] == PARAMETER ? words[2] >> 18 : words[2] & 0xffff;
      function->offsets[ordinal] = offset, function->sizes[ordinal] = size, function->count++;
      if (offset + size > function->bytes) function->bytes = offset + size;
    }
    at += 4 + (at[0] == WITH_PAYLOAD ? at[2] | at[3] << 8 : 0);
  }
}

// A module of Triton's has one kernel, so one handle serves for both.
CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  REQUIRE_CONTEXT();
  const Elf64_Ehdr *header = image;
  REFUSE_UNLESS(!memcmp(image, ELFMAG, SELFMAG) && header->e_machine == EM_CUDA, CUDA_ERROR_INVALID_IMAGE);
  const unsigned char *bytes = image;
  const Elf64_Shdr *sections = (const Elf64_Shdr *)(bytes + header->e_shoff);
  const char *names = (const char *)bytes + sections[header->e_shstrndx].sh_offset;
  CUfunction function = calloc(1, sizeof *function);
  function->dynamic_limit = SHARED_BY_DEFAULT;
  for (const Elf64_Shdr *section = sections; section < sections + header->e_shnum; section++)
    if (!strncmp(names + section->sh_name, ".nv.info", strlen(".nv.info")))
      read_attributes(function, bytes + section->sh_offset, bytes + section->sh_offset + section->sh_size);
  *module = (CUmodule)function;
  REFUSE_UNLESS(function->registers && function->threads && function->count, CUDA_ERROR_INVALID_IMAGE);
  REFUSE_UNLESS(function->bytes <= PARAMETER_BYTES, CUDA_ERROR_INVALID_IMAGE);
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  return *function = (CUfunction)module, CUDA_SUCCESS;
}

// Each quarter of a multiprocessor deals registers to whole warps, 8 a thread at a time.
static int most_threads(CUfunction function) {
  int threads = REGISTERS / ((function->registers + 7) / 8 * 8) / 128 * 128;
  return threads < 1024 ? threads : 1024;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
  *value = attribute == CU_FUNC_ATTRIBUTE_NUM_REGS                ? function->registers
           : attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? most_threads(function)
                                                                  : 0;
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  REQUIRE(attribute == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
  REQUIRE(0 <= value && value <= SHARED_AT_MOST);
  return function->dynamic_limit = value, CUDA_SUCCESS;
}

// cuda.h also sketches strides that grow outwards. FlashAttention's heads inside positions show that they need not.
CUresult cuTensorMapEncodeTiled(CUtensorMap *out, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                const cuuint64_t *shape, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *steps, CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion promotion, CUtensorMapFloatOOBfill fill) {
  REQUIRE_CONTEXT();
  REQUIRE((uintptr_t)out % 64 == 0);
  REQUIRE(type <= CU_TENSOR_MAP_DATA_TYPE_TFLOAT32_FTZ);
  REQUIRE(1 <= rank && rank <= 5);
  REQUIRE(address != NULL && (uintptr_t)address % 16 == 0);
  REQUIRE(interleave == CU_TENSOR_MAP_INTERLEAVE_NONE && swizzle <= CU_TENSOR_MAP_SWIZZLE_128B);
  REQUIRE(box[0] * ELEMENT_BYTES[type] % 16 == 0);
  REQUIRE(swizzle == CU_TENSOR_MAP_SWIZZLE_NONE || box[0] * ELEMENT_BYTES[type] <= 16 << swizzle);
  REQUIRE(fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE || type >= CU_TENSOR_MAP_DATA_TYPE_FLOAT16);
  Map map = {.address = (uintptr_t)address, .rank = rank, .type = type, .swizzle = swizzle, .fill = fill};
  for (int dim = 0; dim < rank; dim++) {
    REQUIRE(1 <= shape[dim] && shape[dim] <= 1ull << 32);
    REQUIRE(1 <= box[dim] && box[dim] <= 256);
    REQUIRE(1 <= steps[dim] && steps[dim] <= 8);
    map.shape[dim] = shape[dim], map.box[dim] = box[dim];
  }
  for (int dim = 0; dim < rank - 1; dim++) {
    REQUIRE(strides[dim] % 16 == 0 && strides[dim] < 1ull << 40);
    map.strides[dim] = strides[dim];
  }
  encodings++;
  return memcpy(out, &map, sizeof map), CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **given, void **extra) {
  REQUIRE_CONTEXT();
  REQUIRE(given != NULL && extra == NULL && config->numAttrs == 0);
  REQUIRE(1 <= config->gridDimX && config->gridDimX < 1u << 31);
  REQUIRE(1 <= config->gridDimY && config->gridDimY < 1 << 16 && 1 <= config->gridDimZ && config->gridDimZ < 1 << 16);
  REQUIRE(config->blockDimX == function->threads && config->blockDimY == 1 && config->blockDimZ == 1);
  REFUSE_UNLESS(config->blockDimX <= most_threads(function), CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES);
  REQUIRE(config->sharedMemBytes <= function->dynamic_limit);
  char parameters[PARAMETER_BYTES];
  for (int n = 0; n < function->count; n++) memcpy(parameters + function->offsets[n], given[n], function->sizes[n]);
  unsigned blocks = config->gridDimX * config->gridDimY * config->gridDimZ;
  if (on_launch) on_launch(function, blocks, config->hStream, parameters, function->bytes);
  if (execute) execute(function, config, given);
  return CUDA_SUCCESS;
}
