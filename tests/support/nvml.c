/* An NVML and a libcuda whose signatures, structures and constants come from NVIDIA's headers.
 * It has one GPU, and answers with the numbers in the NVML_* variables. Whatever has no variable
 * is not supported. */
#include <cuda.h>
#include <nvml.h>
#include <stdlib.h>
#include <string.h>

#define UUID "GPU-00000000-0000-0000-0000-000000000100"
#define HANDLE ((nvmlDevice_t)0x7f00deadbeef0000ULL) /* so that a cut-off pointer is noticed */

#define ANSWER(variable, place)                                  \
  do {                                                           \
    const char *text = getenv("NVML_" variable);                 \
    if (device != HANDLE) return NVML_ERROR_INVALID_ARGUMENT;    \
    if (getenv("NVML_LOST")) return NVML_ERROR_GPU_IS_LOST;      \
    if (!text) return NVML_ERROR_NOT_SUPPORTED;                  \
    place = strtoull(text, NULL, 0);                             \
  } while (0)
#define GETTER(name, type, variable)                    \
  nvmlReturn_t name(nvmlDevice_t device, type *answer) { \
    ANSWER(variable, *answer);                          \
    return NVML_SUCCESS;                                \
  }

nvmlReturn_t nvmlInit_v2(void) { return NVML_SUCCESS; }

nvmlReturn_t nvmlDeviceGetHandleByUUID(const char *uuid, nvmlDevice_t *device) {
  *device = HANDLE;
  return strcmp(uuid, UUID) ? NVML_ERROR_NOT_FOUND : NVML_SUCCESS;
}

GETTER(nvmlDeviceGetEnforcedPowerLimit, unsigned int, "ENFORCED")
GETTER(nvmlDeviceGetPowerManagementDefaultLimit, unsigned int, "DEFAULT")
GETTER(nvmlDeviceGetPowerUsage, unsigned int, "DRAWN")
GETTER(nvmlDeviceGetCurrPcieLinkWidth, unsigned int, "LANES")
GETTER(nvmlDeviceGetMaxPcieLinkWidth, unsigned int, "MOST_LANES")
GETTER(nvmlDeviceGetRetiredPagesPendingStatus, nvmlEnableState_t, "RETIRING")

nvmlReturn_t nvmlDeviceGetComputeMode(nvmlDevice_t device, nvmlComputeMode_t *mode) {
  int is_prohibited;
  ANSWER("PROHIBITED", is_prohibited);
  *mode = is_prohibited ? NVML_COMPUTEMODE_PROHIBITED : NVML_COMPUTEMODE_EXCLUSIVE_PROCESS;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetCurrentClocksEventReasons(nvmlDevice_t device, unsigned long long *bits) {
  const unsigned long long reasons[] = {
      nvmlClocksEventReasonGpuIdle | nvmlClocksEventReasonSwPowerCap,
      nvmlClocksThrottleReasonHwSlowdown, nvmlClocksThrottleReasonHwThermalSlowdown,
      nvmlClocksThrottleReasonHwPowerBrakeSlowdown, nvmlClocksEventReasonSwThermalSlowdown};
  int which;
  if (getenv("NVML_REASONS")) {
    ANSWER("REASONS", *bits);
    return NVML_SUCCESS;
  }
  ANSWER("SLOWDOWN", which);
  *bits = reasons[which];
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetUtilizationRates(nvmlDevice_t device, nvmlUtilization_t *rates) {
  ANSWER("BUSY", rates->gpu);
  rates->memory = 7;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo(nvmlDevice_t device, nvmlMemory_t *memory) {
  ANSWER("USED_V1", memory->used);
  memory->total = memory->free = 7;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetMemoryInfo_v2(nvmlDevice_t device, nvmlMemory_v2_t *memory) {
  if (memory->version != nvmlMemory_v2) return NVML_ERROR_ARGUMENT_VERSION_MISMATCH;
  ANSWER("USED", memory->used);
  memory->total = memory->free = memory->reserved = 7;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetTotalEccErrors(nvmlDevice_t device, nvmlMemoryErrorType_t kind,
                                         nvmlEccCounterType_t counter, unsigned long long *count) {
  ANSWER("ECC", *count);
  if (kind != NVML_MEMORY_ERROR_TYPE_UNCORRECTED || counter != NVML_VOLATILE_ECC) *count = 777;
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetRemappedRows(nvmlDevice_t device, unsigned int *corrRows,
                                       unsigned int *uncRows, unsigned int *isPending,
                                       unsigned int *failureOccurred) {
  ANSWER("REMAP_FAILED", *failureOccurred);
  *corrRows = 7;
  *uncRows = getenv("NVML_ROWS") ? atoi(getenv("NVML_ROWS")) : 0;
  *isPending = getenv("NVML_PENDING") && atoi(getenv("NVML_PENDING"));
  return NVML_SUCCESS;
}

nvmlReturn_t nvmlDeviceGetFieldValues(nvmlDevice_t device, int count, nvmlFieldValue_t *values) {
  if (count != 1 || values->fieldId != NVML_FI_DEV_GET_GPU_RECOVERY_ACTION)
    return NVML_ERROR_INVALID_ARGUMENT;
  values->nvmlReturn = getenv("NVML_RECOVERY") ? NVML_SUCCESS : NVML_ERROR_NOT_SUPPORTED;
  values->value.uiVal = getenv("NVML_RECOVERY") ? atoi(getenv("NVML_RECOVERY")) : 7;
  return NVML_SUCCESS;
}

CUresult cuInit(unsigned flags) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int *level) { return *level = CUDA_VERSION, CUDA_SUCCESS; }
CUresult cuDeviceGetCount(int *count) { return *count = 1, CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *device, int index) { return *device = index, CUDA_SUCCESS; }

CUresult cuDeviceGetName(char *name, int length, CUdevice device) {
  return strncpy(name, getenv("NVML_NAME"), length), CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid(CUuuid *uuid, CUdevice device) {
  return memset(uuid, 0, sizeof *uuid), uuid->bytes[14] = 1, CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) {
  return *value = which == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? 8 : 0, CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem(size_t *bytes, CUdevice device) {
  return *bytes = strtoull(getenv("NVML_TOTAL"), NULL, 0), CUDA_SUCCESS;
}
