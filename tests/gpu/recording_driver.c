/* A libcuda that prints what it is asked. It expects a kernel of (pointer, pointer, int, float). */
#include <stdio.h>
#include <string.h>

int cuDriverGetVersion(int *version) { *version = 13000; return 0; }

static int load(void **module, const char *image) {
    printf("load %.4s\n", image);
    *module = (void *)1;
    return strncmp(image, "good", 4) ? 200 : 0;
}

static int find(void **function, void *module, const char *name) {
    printf("find %s in %p\n", name, module);
    *function = (void *)2;
    return 0;
}

static int set(void *function, int attribute, int value) {
    printf("set %d of %p to %d\n", attribute, function, value);
    return 0;
}

static int launch(void *function, unsigned x, unsigned y, unsigned z, unsigned tx, unsigned ty, unsigned tz,
                  unsigned shared, void *stream, void **values, void **extra) {
    printf("launch %p grid %u %u %u block %u %u %u shared %u stream %zu with %zu %zu %d %g extra %zu\n", function, x, y,
           z, tx, ty, tz, shared, (size_t)stream, *(size_t *)values[0], *(size_t *)values[1], *(int *)values[2],
           *(float *)values[3], (size_t)extra);
    return x ? 0 : 1;
}

int cuGetProcAddress_v2(const char *name, void **found, int version, unsigned long flags, int *status) {
    *found = !strcmp(name, "cuDriverGetVersion")    ? (void *)cuDriverGetVersion
             : !strcmp(name, "cuModuleLoadData")    ? (void *)load
             : !strcmp(name, "cuModuleGetFunction") ? (void *)find
             : !strcmp(name, "cuFuncSetAttribute")  ? (void *)set
             : !strcmp(name, "cuLaunchKernel")      ? (void *)launch
                                                    : NULL;
    setbuf(stdout, NULL);
    return 0;
}
