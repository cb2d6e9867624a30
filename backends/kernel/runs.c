/* Copies of runs of bytes. */
#include "host.h"

void tw_copy_runs(const tw_run *runs, int count, int bypass_cache) {
    (void)bypass_cache;
    for (int n = 0; n < count; n++) memcpy(runs[n].to, runs[n].from, runs[n].size);
}
