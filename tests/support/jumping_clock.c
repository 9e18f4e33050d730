/* Preloaded into a job, this moves its wall clock by the seconds written in the file that CLOCK_FILE names. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *now) {
    int result = syscall(SYS_clock_gettime, clock, now), file;
    if (clock == CLOCK_REALTIME && (file = open(getenv("CLOCK_FILE"), O_RDONLY)) >= 0) {
        char text[32] = {0};
        if (read(file, text, sizeof text - 1) > 0) now->tv_sec += atol(text);
        close(file);
    }
    return result;
}
