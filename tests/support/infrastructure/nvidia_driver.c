/* Stands in for libcuda and libnvidia-ml on a host with three boards, the last one split by MIG.
 * As on a real host, CUDA puts the fastest first and obeys CUDA_VISIBLE_DEVICES; NVML does neither.
 */
#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { OK = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6 };
#define GIB (1ULL << 30)

typedef struct Device {
  const char *uuid;
  unsigned long long total_bytes, used_bytes;
  unsigned percent, celsius, milliwatts; /* 0 where there is no such sensor. */
  struct Device *board;
} Device;

static Device all[] = {
    {"GPU-aaaaaaaa-aaaa-aaaa-aaaa-aaaaaaaaaaaa", 8 * GIB, 1 * GIB, 12, 41, 0},
    {"GPU-bbbbbbbb-bbbb-bbbb-bbbb-bbbbbbbbbbbb", 80 * GIB, 60 * GIB, 97, 68, 612500},
    {"GPU-cccccccc-cccc-cccc-cccc-cccccccccccc", 40 * GIB, 9 * GIB, 0, 55, 180250},
    {"MIG-dddddddd-dddd-dddd-dddd-dddddddddddd", 10 * GIB, 7 * GIB, 0, 0, 0, &all[2]},
};
enum { COUNT = sizeof all / sizeof *all };
static Device *fastest_first[] = {&all[1], &all[0]};
static Device *visible[COUNT];
static int visible_count;

static Device *starting_with(const char *prefix) {
  for (int i = 0; i < COUNT; i++)
    if (!strncmp(all[i].uuid, prefix, strlen(prefix))) return &all[i];
  return NULL;
}

int cuInit(unsigned flags) {
  char *names = strdup(getenv("CUDA_VISIBLE_DEVICES") ?: "0,1");
  for (char *name = strtok(names, ","); name; name = strtok(NULL, ","))
    visible[visible_count++] = isdigit(*name) ? fastest_first[atoi(name)] : starting_with(name);
  return OK;
}
int cuDeviceGetCount(int *count) { return *count = visible_count, OK; }
int cuDeviceGet(int *device, int ordinal) { return *device = ordinal, OK; }
int cuDeviceGetUuid_v2(char *bytes, int device) {
  return memset(bytes, 0x11 * (visible[device]->uuid[4] - 'a' + 10), 16), OK;
}

static int sense(unsigned value, unsigned *out) { return value ? *out = value, OK : NOT_SUPPORTED; }

int nvmlInitWithFlags(unsigned flags) { return OK; }
int nvmlDeviceGetHandleByUUID(const char *uuid, Device **device) {
  return (*device = starting_with(uuid)) ? OK : NOT_FOUND;
}
int nvmlDeviceGetDeviceHandleFromMigDeviceHandle(Device *device, Device **board) {
  return (*board = device->board) ? OK : INVALID_ARGUMENT;
}
int nvmlDeviceGetUUID(Device *device, char *uuid, unsigned size) {
  return strncpy(uuid, device->uuid, size), OK;
}
int nvmlDeviceGetMemoryInfo(Device *device, unsigned long long total_free_used[3]) {
  const char *hang_file = getenv("HANG_WHILE_THERE_IS");
  while (hang_file && !access(hang_file, F_OK)) usleep(10000);
  total_free_used[0] = device->total_bytes;
  total_free_used[1] = device->total_bytes - device->used_bytes;
  total_free_used[2] = device->used_bytes;
  return OK;
}
int nvmlDeviceGetUtilizationRates(Device *device, unsigned gpu_memory[2]) {
  return sense(device->percent, &gpu_memory[0]);
}
int nvmlDeviceGetPowerUsage(Device *device, unsigned *milliwatts) {
  return sense(device->milliwatts, milliwatts);
}
int nvmlDeviceGetEnforcedPowerLimit(Device *device, unsigned *milliwatts) {
  return sense(device->milliwatts ? 700000 : 0, milliwatts);
}
#ifdef OLD_DRIVER
int nvmlDeviceGetTemperature(Device *device, int sensor, unsigned *celsius) {
  return sense(device->celsius, celsius);
}
#else
int nvmlDeviceGetTemperatureV(Device *device, unsigned version_sensor_celsius[3]) {
  return sense(device->celsius, &version_sensor_celsius[2]);
}
#endif
