// The runtime's and the driver's calls about devices, errors and memory.

#include <cstdlib>
#include <cstring>
#include <set>
#include <utility>

#include <cuda.h>

#include "tests/cuda/emulation/machine.h"

namespace emulation {
namespace {

/// -1 until the thread has a context.
thread_local int thread_gpu = -1;
std::atomic<uint64_t> started_gpus = 0;

}  // namespace

Lock lock_machine() {
  static auto* const mutex = new std::mutex;
  return Lock(*mutex);
}

int gpu_count() {
  const char* set = std::getenv("EMULATED_GPUS");
  return set ? std::stoi(set) : 8;
}

int bus_of(int gpu) { return std::getenv("EMULATED_MIG") ? 0 : gpu; }

bool thread_has_context() { return thread_gpu >= 0; }

int current_gpu() {
  if (thread_gpu < 0) cudaSetDevice(0);
  return thread_gpu;
}

}  // namespace emulation

using namespace emulation;

// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)

cudaError_t cudaGetDeviceCount(int* count) {
  if (gpu_count() == 0) return cudaErrorNoDevice;
  *count = gpu_count();
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= gpu_count()) return cudaErrorInvalidDevice;
  thread_gpu = device;
  started_gpus |= uint64_t{1} << device;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = std::max(thread_gpu, 0);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  if (device < 0 || device >= gpu_count()) return cudaErrorInvalidDevice;
  *properties = {};
  std::strcpy(properties->name, "emulated GPU");
  properties->uuid.bytes[0] = static_cast<char>(device + 1);
  properties->pciBusID = bus_of(device);
  return cudaSuccess;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = thread_gpu < 0 ? nullptr : reinterpret_cast<CUcontext>(&thread_gpu);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return ordinal >= 0 && ordinal < gpu_count() ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) {
  *flags = 0;
  *active = static_cast<int>(started_gpus >> device & 1);
  return CUDA_SUCCESS;
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetLastError() { return cudaSuccess; }

const char* cudaGetErrorName(cudaError_t error) {
  return error == cudaErrorNoDevice ? "cudaErrorNoDevice" : "an emulated error";
}

const char* cudaGetErrorString(cudaError_t error) { return cudaGetErrorName(error); }

cudaError_t cudaMalloc(void** address, size_t bytes) {
  const Lock lock = lock_machine();
  *address = allocate_on_gpu(bytes);
  return *address ? cudaSuccess : cudaErrorMemoryAllocation;
}

cudaError_t cudaFree(void* address) {
  const Lock lock = lock_machine();
  if (address) free_on_gpu(address);
  return cudaSuccess;
}

cudaError_t cudaHostAlloc(void** address, size_t bytes, unsigned /*flags*/) {
  const Lock lock = lock_machine();
  *address = allocate_pinned(bytes);
  return *address ? cudaSuccess : cudaErrorMemoryAllocation;
}

cudaError_t cudaFreeHost(void* address) {
  const Lock lock = lock_machine();
  if (address) free_pinned(address);
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t* available, size_t* total) {
  const Lock lock = lock_machine();
  *total = controls.memory_of_a_gpu;
  *available = std::max<int64_t>(0, controls.memory_of_a_gpu - bytes_on_gpu(current_gpu()));
  return cudaSuccess;
}

// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name)
