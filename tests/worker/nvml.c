/* Stands in for NVIDIA's library: a card that tells everything, and one that tells only its name. */
#include <stdio.h>

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, NOT_SUPPORTED = 3, INSUFFICIENT_SIZE = 7 };
typedef unsigned long long wide;
static int cards[2];

#define ANSWER(statements) { if (card != cards) return NOT_SUPPORTED; statements; return SUCCESS; }

int nvmlInit_v2(void) { return SUCCESS; }
int nvmlInitWithFlags(unsigned flags) { return SUCCESS; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return SUCCESS; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, int **card) { *card = cards + index; return SUCCESS; }
int nvmlDeviceGetUUID(int *card, char *text, unsigned length) {
  snprintf(text, length, "GPU-%d", (int)(card - cards));
  return SUCCESS;
}
int nvmlDeviceGetUtilizationRates(int *card, unsigned *rates) ANSWER(rates[0] = 97; rates[1] = 40)
int nvmlDeviceGetMemoryInfo(int *card, wide *memory) ANSWER(memory[0] = 80ULL << 30; memory[1] = 70ULL << 30; memory[2] = 10ULL << 30)
int nvmlDeviceGetTemperature(int *card, int sensor, unsigned *celsius) ANSWER(if (sensor) return INVALID_ARGUMENT; *celsius = 71)
int nvmlDeviceGetClockInfo(int *card, int clock, unsigned *megahertz) ANSWER(*megahertz = 1000 + 100 * clock)
int nvmlDeviceGetPowerUsage(int *card, unsigned *milliwatts) ANSWER(*milliwatts = 310500)
int nvmlDeviceGetTotalEnergyConsumption(int *card, wide *millijoules) ANSWER(*millijoules = 9000000000500ULL)
int nvmlDeviceGetCurrentClocksThrottleReasons(int *card, wide *bits) ANSWER(*bits = 0x24)
int nvmlDeviceGetComputeRunningProcesses_v3(int *card, unsigned *count, void *room) ANSWER(*count = 2; return INSUFFICIENT_SIZE)
