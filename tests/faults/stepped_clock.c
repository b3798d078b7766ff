/* Preloaded into a process, this moves its wall clock by the seconds in the file STEPSEAL_TEST_CLOCK, as setting
 * the system's clock would. Monotonic clocks are left alone. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/time.h>
#include <threads.h>
#include <time.h>
#include <unistd.h>

#define SLICE_S 1
#define WALL_FROM_S 1000000000 /* A monotonic clock never reads this much. */

static volatile int64_t none, *step_s = &none;
static int (*real_gettime)(clockid_t, struct timespec *);
static int (*real_timedwait)(pthread_cond_t *, pthread_mutex_t *, const struct timespec *);

__attribute__((constructor)) static void start(void) {
    real_gettime = dlsym(RTLD_NEXT, "clock_gettime");
    real_timedwait = dlsym(RTLD_NEXT, "pthread_cond_timedwait");
    int file = open(getenv("STEPSEAL_TEST_CLOCK"), O_RDONLY);
    step_s = mmap(NULL, sizeof *step_s, PROT_READ, MAP_SHARED, file, 0);
    close(file);
}

int clock_gettime(clockid_t clock, struct timespec *now) {
    if (!real_gettime) start();
    int failed = real_gettime(clock, now);
    if (clock == CLOCK_REALTIME || clock == CLOCK_REALTIME_COARSE) now->tv_sec += *step_s;
    return failed;
}

int gettimeofday(struct timeval *now, void *zone) {
    struct timespec fine;
    clock_gettime(CLOCK_REALTIME, &fine);
    *now = (struct timeval){fine.tv_sec, fine.tv_nsec / 1000};
    return 0;
}

int timespec_get(struct timespec *now, int base) { return clock_gettime(CLOCK_REALTIME, now) ? 0 : base; }

/* A wait until a time of day ends early when the clock jumps on, and goes on for longer when it jumps back. */
int pthread_cond_timedwait(pthread_cond_t *condition, pthread_mutex_t *mutex, const struct timespec *until) {
    if (!real_timedwait) start();
    if (until->tv_sec < WALL_FROM_S) return real_timedwait(condition, mutex, until);
    int64_t before = *step_s;
    struct timespec now, end = {until->tv_sec - before, until->tv_nsec};
    real_gettime(CLOCK_REALTIME, &now);
    int sliced = end.tv_sec > now.tv_sec + SLICE_S;
    if (sliced) end.tv_sec = now.tv_sec + SLICE_S;
    int result = real_timedwait(condition, mutex, &end);
    if (result != ETIMEDOUT || !(sliced || *step_s < before)) return result;
    return pthread_cond_timedwait(condition, mutex, until);
}

/* librdkafka waits with this. glibc's own would call the real function above, and so spin or hang for the whole step. */
int cnd_timedwait(cnd_t *condition, mtx_t *mutex, const struct timespec *until) {
    int result = pthread_cond_timedwait((pthread_cond_t *)condition, (pthread_mutex_t *)mutex, until);
    return result == ETIMEDOUT ? thrd_timedout : result ? thrd_error : thrd_success;
}
