// Preloaded into a process, it makes each read at an offset wait, as on a network file system.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <sys/uio.h>
#include <unistd.h>

int delay_microseconds = 0;

#define DELAYED(name, parameters, arguments) \
  ssize_t name parameters { \
    static ssize_t(*real) parameters; \
    if (!real) real = dlsym(RTLD_NEXT, #name); \
    if (delay_microseconds) usleep(delay_microseconds); \
    return real arguments; \
  }

DELAYED(pread64, (int f, void *to, size_t n, off64_t at), (f, to, n, at))
DELAYED(preadv64, (int f, const struct iovec *to, int n, off64_t at), (f, to, n, at))
DELAYED(preadv64v2, (int f, const struct iovec *to, int n, off64_t at, int how), (f, to, n, at, how))
