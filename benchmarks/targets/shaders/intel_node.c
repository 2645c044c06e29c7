/* Preloaded, this stands in for an Intel GPU's device node, so that Mesa's driver starts and compiles.
   Nothing executes. Debian builds such shims for the other vendors only.
   MOCK_NODE names an empty file, which serves as the GPU's memory, and MOCK_PCI_ID the card. */
#define _GNU_SOURCE
#include <errno.h>
#include <i915_drm.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <xf86drm.h>

enum { SLICES = 8, SUBSLICES = 4, UNITS = 16, PAGE = 65536 };

int drmGetDevice2(int fd, uint32_t flags, drmDevicePtr *found) {
    static char *nodes[DRM_NODE_MAX];
    static drmPciBusInfo bus;
    static drmPciDeviceInfo card = {.vendor_id = 0x8086, .revision_id = 8};
    static drmDevice device = {nodes, 1 << DRM_NODE_RENDER, DRM_BUS_PCI, {&bus}, {&card}};
    nodes[DRM_NODE_PRIMARY] = nodes[DRM_NODE_RENDER] = getenv("MOCK_NODE");
    card.device_id = strtol(getenv("MOCK_PCI_ID"), NULL, 16);
    *found = &device;
    return 0;
}

int drmGetDevices2(uint32_t flags, drmDevicePtr found[], int most) {
    return found ? !drmGetDevice2(-1, flags, found) : 1;
}

drmVersionPtr drmGetVersion(int fd) {
    static drmVersion version = {1, 6, 0, 4, "i915"};
    return &version;
}

void drmFreeDevice(drmDevicePtr *device) {}
void drmFreeDevices(drmDevicePtr devices[], int count) {}
void drmFreeVersion(drmVersionPtr version) {}

static void answer(struct drm_i915_query_item *item) {
    union {
        struct drm_i915_query_topology_info topology;
        struct drm_i915_query_engine_info engines;
        struct drm_i915_query_memory_regions memory;
        char bytes[512];
    } reply = {.bytes = {0}};
    switch (item->query_id) {
    case DRM_I915_QUERY_TOPOLOGY_INFO:
    case DRM_I915_QUERY_GEOMETRY_SUBSLICES:
        memset(&reply, 0xFF, sizeof reply); /* Every unit is present. */
        reply.topology = (struct drm_i915_query_topology_info){
            0, 1, SLICES * SUBSLICES, UNITS, 1, SLICES * SUBSLICES / 8, 1 + SLICES * SUBSLICES / 8, 2};
        reply.topology.data[0] = 1;
        break;
    case DRM_I915_QUERY_ENGINE_INFO:
        reply.engines.num_engines = 2;
        reply.engines.engines[1].engine.engine_class = I915_ENGINE_CLASS_COPY;
        break;
    case DRM_I915_QUERY_MEMORY_REGIONS:
        for (; reply.memory.num_regions < 2; reply.memory.num_regions++) {
            struct drm_i915_memory_region_info *region = &reply.memory.regions[reply.memory.num_regions];
            region->region.memory_class = reply.memory.num_regions;
            region->probed_size = region->unallocated_size = 16ull << 30;
        }
        break;
    default:
        item->length = -EINVAL;
        return;
    }
    if (item->length)
        memcpy((void *)item->data_ptr, &reply, sizeof reply);
    item->length = sizeof reply;
}

int ioctl(int fd, unsigned long request, ...) {
    static uint32_t pages = 1;
    va_list rest;
    va_start(rest, request);
    void *argument = va_arg(rest, void *);
    va_end(rest);
    if (_IOC_TYPE(request) != DRM_IOCTL_BASE)
        return _IOC_TYPE(request) == 'b' ? 0 : syscall(SYS_ioctl, fd, request, argument);

    switch (_IOC_NR(request)) {
    case _IOC_NR(DRM_IOCTL_GET_CAP):
        ((struct drm_get_cap *)argument)->value = 1;
        break;
    case _IOC_NR(DRM_IOCTL_I915_GETPARAM): { /* 4 is both "yes" and the version of mmap. */
        drm_i915_getparam_t *asked = argument;
        *asked->value = asked->param == I915_PARAM_CS_TIMESTAMP_FREQUENCY ? 19200000 : 4;
        break;
    }
    case _IOC_NR(DRM_IOCTL_I915_QUERY):
        answer((void *)((struct drm_i915_query *)argument)->items_ptr);
        break;
    case _IOC_NR(DRM_IOCTL_I915_GEM_CONTEXT_GETPARAM): {
        struct drm_i915_gem_context_param *asked = argument;
        asked->value = asked->param == I915_CONTEXT_PARAM_GTT_SIZE ? 1ull << 48 : 0;
        break;
    }
    case _IOC_NR(DRM_IOCTL_I915_GEM_CREATE):
    case _IOC_NR(DRM_IOCTL_I915_GEM_CREATE_EXT): { /* A buffer's handle is its first page in the file. */
        struct drm_i915_gem_create *buffer = argument;
        buffer->handle = __atomic_fetch_add(&pages, buffer->size / PAGE + 1, __ATOMIC_RELAXED);
        return ftruncate(fd, 1ull << 38);
    }
    case _IOC_NR(DRM_IOCTL_I915_GEM_MMAP_OFFSET): {
        struct drm_i915_gem_mmap_offset *place = argument;
        place->offset = (uint64_t)place->handle * PAGE;
        break;
    }
    case _IOC_NR(DRM_IOCTL_PRIME_HANDLE_TO_FD):
        ((struct drm_prime_handle *)argument)->fd = dup(fd);
        break;
    case _IOC_NR(DRM_IOCTL_SYNCOBJ_CREATE):
    case _IOC_NR(DRM_IOCTL_I915_GEM_CONTEXT_CREATE):
        *(uint32_t *)argument = 1;
    }
    return 0;
}
