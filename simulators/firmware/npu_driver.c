/* Stands in for Arm's Ethos-U core driver. It checks what that checks, and hands each job to the
 * simulated NPU on the Python side. */
#include "board.h"
#include "harness.h"

#define REGIONS 3
#define ALIGNMENT 16

struct ethosu_driver {
    int reserved;
};

static struct ethosu_driver only;

struct ethosu_driver *ethosu_reserve_driver(void)
{
    if (only.reserved) harness_fault("a wait for an NPU that was never released", 0, 0);
    only.reserved = 1;
    return &only;
}

void ethosu_release_driver(struct ethosu_driver *driver) { driver->reserved = 0; }

int ethosu_invoke_v3(struct ethosu_driver *driver, const void *payload, const int payload_size,
                     uint64_t *const addresses, const size_t *sizes, const int count, void *user)
{
    void *regions[REGIONS] = {0};
    size_t region_sizes[REGIONS] = {0};
    (void)user;
    if (!driver->reserved || count > REGIONS) harness_fault("a wrong call of the NPU driver", 0, 0);
    if ((uintptr_t)payload % ALIGNMENT)
        harness_fault("a misaligned NPU payload", 0, (uintptr_t)payload);
    for (int i = 0; i < count; i++) {
        regions[i] = (void *)(uintptr_t)addresses[i];
        region_sizes[i] = sizes[i];
        if (addresses[i] % ALIGNMENT || (sizes[i] && !regions[i]))
            harness_fault("a missing or misaligned NPU region", 0, (uintptr_t)regions[i]);
    }
    harness_npu_job(payload, (uint32_t)payload_size, regions, region_sizes);
    return 0;
}
