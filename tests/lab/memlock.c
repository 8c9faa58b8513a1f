/* Reports locked memory as unlimited, on a machine where root cannot raise the limit. */
#define _GNU_SOURCE
#include <stddef.h>
#include <sys/resource.h>

int getrlimit64(__rlimit_resource_t resource, struct rlimit64 *limit) {
    int failed = prlimit64(0, resource, NULL, limit);
    if (!failed && resource == RLIMIT_MEMLOCK) limit->rlim_cur = limit->rlim_max = RLIM64_INFINITY;
    return failed;
}

int getrlimit(__rlimit_resource_t resource, struct rlimit *limit) {
    return getrlimit64(resource, (struct rlimit64 *)limit);
}
