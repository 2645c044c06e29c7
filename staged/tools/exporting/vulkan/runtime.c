/* Runs the tables of one export. Every number in them that may vary is a position in `values`. */

#ifdef _WIN32
/* windows.h would take many of the names below. */
__declspec(dllimport) void *__stdcall LoadLibraryA(const char *);
__declspec(dllimport) void *__stdcall GetProcAddress(void *, const char *);
#define find_function GetProcAddress
static void *load_loader(void) { return LoadLibraryA("vulkan-1.dll"); }
#else
#include <dlfcn.h>
#define find_function dlsym
static void *load_loader(void) {
    static const char *const names[] = {
        "libvulkan.so.1", "libvulkan.so", "libvulkan.1.dylib", "/opt/homebrew/lib/libvulkan.1.dylib",
        "/usr/local/lib/libvulkan.1.dylib", "libMoltenVK.dylib", "/opt/homebrew/lib/libMoltenVK.dylib"};
    void *library = NULL;
    for (size_t at = 0; at < sizeof names / sizeof *names && !library; at++)
        library = dlopen(names[at], RTLD_NOW);
    return library;
}
#endif

#define COUNT(table) (sizeof table / sizeof *table - 1) /* C has no empty arrays, so each has a spare. */
#define TRY(call) do { int32_t result = (call); if (result < 0) return status_of(result); } while (0)
#define PASS_ON(call) do { int32_t status = (call); if (status) return status; } while (0)

/* A call's own memory. The donated arrays and the weights follow. */
enum { ARENA, TENSORS, HOST, SIZES, DONATED };
enum { INPUT, OUTPUT, STATE, ALARMS };
enum { MOST_LAUNCHES = 4096, STAGING_BYTES = 16 << 20, ALIGNMENT = 256 };

typedef struct { const uint32_t *code; uint32_t words, bindings, has_sizes, whole_subgroups, subgroup; } Shader;
/* A part of a tensor, which is cut to that tensor's bytes in each call. */
typedef struct { int32_t region, offset, bytes; int64_t start, length; } Binding;
/* A launch, or with no shader a jump. That is taken unless its binding holds a flag that is set. */
typedef struct { int32_t shader, binding, groups[3], work, passed, passes, slot; int64_t steps; int32_t to, trips; } Step;
typedef struct { int32_t role, region, offset, bytes, on_host; } Tensor;
typedef struct { int64_t start, bytes; } Chunk;
typedef struct { void *buffer, *memory, *mapped; int64_t bytes; } Region;

/* TABLES */

typedef struct SESSION {
    Api api;
    void *instance, *physical, *device, *queue, *pool, *commands, *fence, *descriptors;
    struct { void *module, *bindings, *layout, *handle; } pipelines[COUNT(shaders) + 1];
    void *sets[COUNT(steps) + 1];
    Region regions[DONATED + 1 + COUNT(chunks)];
    int64_t given[SIZE_COUNT + 1], values[VALUE_COUNT], visits[COUNT(steps) + 1];
    double budget, used;
    int is_laid_out, is_lost, has_state[COUNT(tensors) + 1];
} Session;

static int32_t status_of(int32_t result) {
    return result == -1 || result == -2 ? STAGED_OUT_OF_MEMORY : STAGED_DEVICE_FAILED;
}

static int64_t lesser(int64_t a, int64_t b) { return a < b ? a : b; }

/* Devices */

static int lists(const ExtensionProperties *offered, uint32_t count, const char *name) {
    for (uint32_t at = 0; at < count; at++)
        if (!strcmp(offered[at].extensionName, name))
            return 1;
    return 0;
}

static int32_t start_vulkan(Session *s) {
    void *library = load_loader();
    for (size_t at = 0; at != COUNT(functions); at++) {
        void *function = library ? find_function(library, functions[at]) : NULL;
        if (!function)
            return STAGED_NO_DEVICE;
        memcpy((void **)&s->api + at, &function, sizeof function);
    }
    ExtensionProperties offered[128];
    uint32_t count = 128;
    const char *portability = "VK_KHR_portability_enumeration";
    TRY(s->api.EnumerateInstanceExtensionProperties(NULL, &count, offered));
    uint32_t is_listed = (uint32_t)lists(offered, count, portability);
    ApplicationInfo application = {IS(ApplicationInfo), .pEngineName = "staged", .apiVersion = VERSION_1_1};
    InstanceCreateInfo info = {
        IS(InstanceCreateInfo), .flags = is_listed * ENUMERATE_PORTABILITY, .pApplicationInfo = &application,
        .enabledExtensionCount = is_listed, .ppEnabledExtensionNames = &portability};
    if (s->api.CreateInstance(&info, NULL, &s->instance) >= 0)
        return STAGED_OK;
    s->instance = NULL;
    return STAGED_NO_DEVICE;
}

/* Opens the device if it has all that the shaders need. */
static int32_t try_device(Session *s, void *physical) {
    QueueFamilyProperties families[32];
    uint32_t count = 32, family = 0, enabled = 0;
    s->api.GetPhysicalDeviceQueueFamilyProperties(physical, &count, families);
    while (family < count && !(families[family].queueFlags & QUEUE_COMPUTE))
        family++;
    if (family == count)
        return STAGED_NO_DEVICE;
    TRY(s->api.EnumerateDeviceExtensionProperties(physical, NULL, &count, NULL));
    ExtensionProperties *offered = calloc(count + 1, sizeof *offered);
    if (!offered)
        return STAGED_OUT_OF_MEMORY;
    s->api.EnumerateDeviceExtensionProperties(physical, NULL, &count, offered);
    const char *names[COUNT(extensions) + 1];
    while (extensions[enabled] && lists(offered, count, extensions[enabled]))
        names[enabled] = extensions[enabled], enabled++;
    int has_all = !extensions[enabled];
    names[enabled] = "VK_KHR_portability_subset";
    enabled += (uint32_t)lists(offered, count, names[enabled]);
    free(offered);
    if (!has_all || !suits(&s->api, s->instance, physical))
        return STAGED_NO_DEVICE;
    float priority = 1;
    DeviceQueueCreateInfo queue = {
        IS(DeviceQueueCreateInfo), .queueFamilyIndex = family, .queueCount = 1, .pQueuePriorities = &priority};
    DeviceCreateInfo info = {
        IS(DeviceCreateInfo), .pNext = &wanted0, .queueCreateInfoCount = 1, .pQueueCreateInfos = &queue,
        .enabledExtensionCount = enabled, .ppEnabledExtensionNames = names};
    void *device;
    TRY(s->api.CreateDevice(physical, &info, NULL, &device));
    s->physical = physical, s->device = device;
    s->api.GetDeviceQueue(device, family, 0, &s->queue);
    CommandPoolCreateInfo pool = {IS(CommandPoolCreateInfo), .flags = POOL_RESETS_BUFFERS, .queueFamilyIndex = family};
    TRY(s->api.CreateCommandPool(device, &pool, NULL, &s->pool));
    CommandBufferAllocateInfo buffer = {IS(CommandBufferAllocateInfo), .commandPool = s->pool, .commandBufferCount = 1};
    TRY(s->api.AllocateCommandBuffers(device, &buffer, &s->commands));
    TRY(s->api.CreateFence(device, &(FenceCreateInfo){IS(FenceCreateInfo)}, NULL, &s->fence));
    return STAGED_OK;
}

static int32_t choose_device(Session *s, const char *name) {
    void *devices[64];
    uint32_t count = 64;
    if (s->api.EnumeratePhysicalDevices(s->instance, &count, devices) < 0)
        return STAGED_NO_DEVICE;
    for (size_t kind = 0; kind != COUNT(kinds); kind++)
        for (uint32_t at = 0; at < count; at++) {
            Properties its;
            s->api.GetPhysicalDeviceProperties(devices[at], &its);
            if (its.deviceType != kinds[kind].type || its.apiVersion < VERSION_1_1 ||
                (name && !strstr(its.deviceName, name)))
                continue;
            s->budget = kinds[kind].most_work;
            int32_t status = try_device(s, devices[at]);
            if (status != STAGED_NO_DEVICE)
                return status;
        }
    return STAGED_NO_DEVICE;
}

static int32_t create_pipelines(Session *s) {
    for (size_t at = 0; at != COUNT(shaders); at++) {
        const Shader *shader = &shaders[at];
        DescriptorSetLayoutBinding slots[MOST_BINDINGS + 1];
        for (uint32_t slot = 0; slot <= shader->bindings; slot++)
            slots[slot] = (DescriptorSetLayoutBinding){
                slot, slot < shader->bindings ? DESCRIPTOR_STORAGE_BUFFER : DESCRIPTOR_UNIFORM_BUFFER, 1,
                SHADER_COMPUTE, NULL};
        DescriptorSetLayoutCreateInfo set = {
            IS(DescriptorSetLayoutCreateInfo), .bindingCount = shader->bindings + shader->has_sizes, .pBindings = slots};
        TRY(s->api.CreateDescriptorSetLayout(s->device, &set, NULL, &s->pipelines[at].bindings));
        PipelineLayoutCreateInfo layout = {
            IS(PipelineLayoutCreateInfo), .setLayoutCount = 1, .pSetLayouts = &s->pipelines[at].bindings};
        TRY(s->api.CreatePipelineLayout(s->device, &layout, NULL, &s->pipelines[at].layout));
        ShaderModuleCreateInfo module = {IS(ShaderModuleCreateInfo), .codeSize = 4 * shader->words, .pCode = shader->code};
        TRY(s->api.CreateShaderModule(s->device, &module, NULL, &s->pipelines[at].module));
        RequiredSubgroupSize size = {IS(RequiredSubgroupSize), .requiredSubgroupSize = shader->subgroup};
        ComputePipelineCreateInfo info = {
            IS(ComputePipelineCreateInfo), .flags = PIPELINE_DISPATCH_BASE, .layout = s->pipelines[at].layout,
            .stage = {IS(ShaderStageCreateInfo), .pNext = shader->subgroup ? &size : NULL,
                      .flags = shader->whole_subgroups * REQUIRE_FULL_SUBGROUPS, .stage = SHADER_COMPUTE,
                      .module = s->pipelines[at].module, .pName = "main"}};
        TRY(s->api.CreateComputePipelines(s->device, NULL, 1, &info, NULL, &s->pipelines[at].handle));
    }
    DescriptorPoolSize counts[] = {
        {DESCRIPTOR_STORAGE_BUFFER, COUNT(bindings) + 1}, {DESCRIPTOR_UNIFORM_BUFFER, COUNT(steps) + 1}};
    DescriptorPoolCreateInfo pool = {
        IS(DescriptorPoolCreateInfo), .maxSets = COUNT(steps) + 1, .poolSizeCount = 2, .pPoolSizes = counts};
    TRY(s->api.CreateDescriptorPool(s->device, &pool, NULL, &s->descriptors));
    for (size_t at = 0; at != COUNT(steps); at++)
        if (steps[at].shader >= 0) {
            DescriptorSetAllocateInfo set = {
                IS(DescriptorSetAllocateInfo), .descriptorPool = s->descriptors, .descriptorSetCount = 1,
                .pSetLayouts = &s->pipelines[steps[at].shader].bindings};
            TRY(s->api.AllocateDescriptorSets(s->device, &set, &s->sets[at]));
        }
    return STAGED_OK;
}

/* Memory */

static void release(Session *s, Region *region) {
    s->api.DestroyBuffer(s->device, region->buffer, NULL);
    s->api.FreeMemory(s->device, region->memory, NULL);
    *region = (Region){0};
}

/* A region grows, and never shrinks. If the best type of memory is full, any other will do. */
static int32_t reserve(Session *s, int number, int64_t bytes) {
    Region *region = &s->regions[number];
    if (region->bytes >= bytes)
        return STAGED_OK;
    release(s, region);
    int is_mapped = number == HOST || number == SIZES;
    uint32_t needed = is_mapped ? MEMORY_HOST_VISIBLE | MEMORY_HOST_COHERENT : 0;
    uint32_t best = is_mapped ? MEMORY_HOST_CACHED : MEMORY_DEVICE_LOCAL;
    BufferCreateInfo info = {
        IS(BufferCreateInfo), .size = (uint64_t)bytes, .usage = USAGE_STORAGE | USAGE_TRANSFER | USAGE_UNIFORM};
    TRY(s->api.CreateBuffer(s->device, &info, NULL, &region->buffer));
    MemoryRequirements needs;
    MemoryProperties offered;
    s->api.GetBufferMemoryRequirements(s->device, region->buffer, &needs);
    s->api.GetPhysicalDeviceMemoryProperties(s->physical, &offered);
    for (int settles = 0; settles < 2; settles++)
        for (uint32_t type = 0; type < offered.memoryTypeCount; type++) {
            MemoryType its = offered.memoryTypes[type];
            MemoryAllocateInfo wanted = {IS(MemoryAllocateInfo), .allocationSize = needs.size, .memoryTypeIndex = type};
            void *memory;
            if (!(needs.memoryTypeBits >> type & 1) || (its.propertyFlags & needed) != needed ||
                its.propertyFlags > MEMORY_KNOWN_FLAGS || (its.propertyFlags & best ? settles : !settles) ||
                needs.size > offered.memoryHeaps[its.heapIndex].size ||
                s->api.AllocateMemory(s->device, &wanted, NULL, &memory) < 0)
                continue;
            region->memory = memory;
            TRY(s->api.BindBufferMemory(s->device, region->buffer, memory, 0));
            if (is_mapped)
                TRY(s->api.MapMemory(s->device, memory, 0, (uint64_t)bytes, 0, &region->mapped));
            region->bytes = bytes;
            return STAGED_OK;
        }
    return STAGED_OUT_OF_MEMORY;
}

static DescriptorBufferInfo located(const Session *s, const Binding *binding) {
    int64_t bytes = s->values[binding->bytes], start = binding->start < bytes ? binding->start : 0;
    return (DescriptorBufferInfo){
        s->regions[binding->region].buffer, (uint64_t)(s->values[binding->offset] + start),
        (uint64_t)lesser(binding->length, bytes - start)};
}

/* Gives each launch its buffers and its sizes. Calls that repeat their sizes skip it. */
static int32_t lay_out(Session *s, const int64_t *given) {
    if (s->is_laid_out && !memcmp(s->given, given, sizeof s->given))
        return STAGED_OK;
    s->is_laid_out = 0;
    memcpy(s->given, given, sizeof s->given);
    compute(given, s->values);
    for (int region = 0; region <= DONATED; region++)
        PASS_ON(reserve(s, region, s->values[region_bytes[region]]));
    for (size_t at = 0; at != COUNT(steps); at++) {
        const Step *step = &steps[at];
        if (step->shader < 0)
            continue;
        const Shader *shader = &shaders[step->shader];
        for (int32_t word = 0; word < step->passes; word++)
            ((int32_t *)s->regions[SIZES].mapped)[step->slot / 4 + word] = (int32_t)s->values[passed[step->passed + word]];
        for (uint32_t slot = 0; slot < shader->bindings + shader->has_sizes; slot++) {
            int is_storage = slot < shader->bindings;
            DescriptorBufferInfo place = {s->regions[SIZES].buffer, (uint64_t)step->slot, (4u * (uint32_t)step->passes + 15) & ~15u};
            if (is_storage)
                place = located(s, &bindings[(uint32_t)step->binding + slot]);
            WriteDescriptorSet write = {
                IS(WriteDescriptorSet), .dstSet = s->sets[at], .dstBinding = slot, .descriptorCount = 1,
                .descriptorType = is_storage ? DESCRIPTOR_STORAGE_BUFFER : DESCRIPTOR_UNIFORM_BUFFER,
                .pBufferInfo = &place};
            s->api.UpdateDescriptorSets(s->device, 1, &write, 0, NULL);
        }
    }
    s->is_laid_out = 1;
    return STAGED_OK;
}

/* Commands */

static int32_t begin(Session *s) {
    s->used = 0;
    TRY(s->api.BeginCommandBuffer(s->commands, &(CommandBufferBeginInfo){IS(CommandBufferBeginInfo)}));
    return STAGED_OK;
}

static void barrier(Session *s, uint32_t stages, uint32_t accesses) {
    uint32_t usual = STAGE_COMPUTE | STAGE_TRANSFER, writes = SHADER_WRITE | TRANSFER_WRITE;
    MemoryBarrier its = {
        IS(MemoryBarrier), .srcAccessMask = writes, .dstAccessMask = writes | SHADER_READ | TRANSFER_READ | accesses};
    s->api.CmdPipelineBarrier(s->commands, usual, usual | stages, 0, 1, &its, 0, NULL, 0, NULL);
}

static void copy(Session *s, int from, int64_t start, int to, int64_t place, int64_t bytes) {
    BufferCopy part = {(uint64_t)start, (uint64_t)place, (uint64_t)bytes};
    if (bytes)
        s->api.CmdCopyBuffer(s->commands, s->regions[from].buffer, s->regions[to].buffer, 1, &part);
}

/* Runs what is recorded, waits for it, and begins again. */
static int32_t submit(Session *s) {
    SubmitInfo info = {IS(SubmitInfo), .commandBufferCount = 1, .pCommandBuffers = &s->commands};
    barrier(s, STAGE_HOST, HOST_READ);
    s->is_lost = 1;
    TRY(s->api.EndCommandBuffer(s->commands));
    TRY(s->api.ResetFences(s->device, 1, &s->fence));
    TRY(s->api.QueueSubmit(s->queue, 1, &info, s->fence));
    TRY(s->api.WaitForFences(s->device, 1, &s->fence, 1, UINT64_MAX));
    PASS_ON(begin(s));
    s->is_lost = 0;
    return STAGED_OK;
}

/* In as many submissions as it takes to keep each well within a watchdog's patience. */
static int32_t launch(Session *s, const Step *step) {
    int64_t x = s->values[step->groups[0]], y = s->values[step->groups[1]], z = s->values[step->groups[2]];
    double work = (double)s->values[step->work] / s->budget;
    double length = (double)lesser(step->steps, s->values[step->work]) / MOST_STEPS + 1.0 / MOST_LAUNCHES;
    int64_t each = work > 1 ? (int64_t)((double)x / work) : x;
    each += !each;
    for (int64_t first = 0; first < x; first += each) {
        int64_t count = lesser(each, x - first);
        double share = work * (double)count / (double)x, cost = share > length ? share : length;
        if (s->used > 0 && s->used + cost > 1)
            PASS_ON(submit(s));
        s->used += cost;
        s->api.CmdBindPipeline(s->commands, BIND_COMPUTE, s->pipelines[step->shader].handle);
        s->api.CmdBindDescriptorSets(
            s->commands, BIND_COMPUTE, s->pipelines[step->shader].layout, 0, 1, &s->sets[step - steps], 0, NULL);
        s->api.CmdDispatchBase(s->commands, (uint32_t)first, 0, 0, (uint32_t)count, (uint32_t)y, (uint32_t)z);
        barrier(s, 0, 0);
    }
    return STAGED_OK;
}

static int32_t follow_steps(Session *s) {
    memset(s->visits, 0, sizeof s->visits);
    for (size_t at = 0; at != COUNT(steps);) {
        const Step *step = &steps[at];
        int goes_on = step->shader >= 0;
        if (goes_on) {
            PASS_ON(launch(s, step));
        } else if (step->trips >= 0) {
            goes_on = ++s->visits[at] % (s->values[step->trips] + 1) != 0;
        } else if (step->binding >= 0) {
            const Binding *flag = &bindings[step->binding];
            copy(s, flag->region, s->values[flag->offset], HOST, 0, 4);
            PASS_ON(submit(s));
            goes_on = *(int32_t *)s->regions[HOST].mapped != 0;
        }
        at = goes_on ? at + 1 : (size_t)step->to;
    }
    return STAGED_OK;
}

/* What the public functions do */

static void end(Session *s) {
    if (s && s->device) {
        s->api.QueueWaitIdle(s->queue);
        for (size_t at = 0; at != COUNT(shaders); at++) {
            s->api.DestroyPipeline(s->device, s->pipelines[at].handle, NULL);
            s->api.DestroyShaderModule(s->device, s->pipelines[at].module, NULL);
            s->api.DestroyPipelineLayout(s->device, s->pipelines[at].layout, NULL);
            s->api.DestroyDescriptorSetLayout(s->device, s->pipelines[at].bindings, NULL);
        }
        s->api.DestroyCommandPool(s->device, s->pool, NULL);
        for (size_t at = 0; at <= DONATED + COUNT(chunks); at++)
            release(s, &s->regions[at]);
        s->api.DestroyDescriptorPool(s->device, s->descriptors, NULL);
        s->api.DestroyFence(s->device, s->fence, NULL);
        s->api.DestroyDevice(s->device, NULL);
    }
    if (s && s->instance)
        s->api.DestroyInstance(s->instance, NULL);
    free(s);
}

static int32_t set_up(Session *s, const char *weights, const char *name) {
    PASS_ON(start_vulkan(s));
    PASS_ON(choose_device(s, name));
    PASS_ON(create_pipelines(s));
    PASS_ON(begin(s));
    for (size_t at = 0; at != COUNT(chunks); at++) {
        int region = DONATED + 1 + (int)at;
        PASS_ON(reserve(s, region, chunks[at].bytes + ALIGNMENT)); /* An empty weight is bound too. */
        PASS_ON(reserve(s, HOST, lesser(chunks[at].bytes, STAGING_BYTES)));
        for (int64_t done = 0; done < chunks[at].bytes; done += s->regions[HOST].bytes) {
            int64_t bytes = lesser(chunks[at].bytes - done, s->regions[HOST].bytes);
            memcpy(s->regions[HOST].mapped, weights + chunks[at].start + done, (size_t)bytes);
            copy(s, HOST, 0, region, done, bytes);
            PASS_ON(submit(s));
        }
    }
    return STAGED_OK;
}

static int32_t start(const void *weights, const char *name, Session **session) {
    if (session)
        *session = NULL;
    if (!session || (COUNT(chunks) && !weights))
        return STAGED_MISALIGNED;
    if (weights && memcmp(weights, weights_header, sizeof weights_header))
        return STAGED_WRONG_WEIGHTS;
    Session *s = calloc(1, sizeof *s);
    int32_t status = s ? set_up(s, weights, name) : STAGED_OUT_OF_MEMORY;
    if (status)
        end(s);
    else
        *session = s;
    return status;
}

/* There is a pointer for each of `tensors`. That for the guard's alarms is null. */
static int32_t call(Session *s, const int64_t *given, void *const *pointers) {
    if (!s)
        return STAGED_MISALIGNED;
    if (s->is_lost)
        return STAGED_DEVICE_FAILED;
    PASS_ON(lay_out(s, given));
    const int64_t *values = s->values;
    char *host = s->regions[HOST].mapped;
    for (size_t at = 0; at != COUNT(tensors); at++)
        if (!pointers[at] && values[tensors[at].bytes] && tensors[at].role != ALARMS && !s->has_state[at])
            return STAGED_MISALIGNED;
    for (size_t at = 0; at != COUNT(tensors); at++) {
        const Tensor *its = &tensors[at];
        if (pointers[at] && its->role != OUTPUT) {
            memcpy(host + values[its->on_host], pointers[at], (size_t)values[its->bytes]);
            copy(s, HOST, values[its->on_host], its->region, values[its->offset], values[its->bytes]);
            s->has_state[at] = its->role == STATE;
        }
    }
    barrier(s, 0, 0);
    PASS_ON(follow_steps(s));
    for (size_t at = 0; at != COUNT(tensors); at++) {
        const Tensor *its = &tensors[at];
        if (pointers[at] ? its->role != INPUT : its->role == ALARMS)
            copy(s, its->region, values[its->offset], HOST, values[its->on_host], values[its->bytes]);
    }
    PASS_ON(submit(s));
    int32_t status = STAGED_OK;
    for (size_t at = 0; at != COUNT(tensors); at++) {
        const Tensor *its = &tensors[at];
        if (pointers[at] && its->role != INPUT)
            memcpy(pointers[at], host + values[its->on_host], (size_t)values[its->bytes]);
        for (int64_t byte = 0; its->role == ALARMS && byte < values[its->bytes]; byte++)
            status = host[values[its->on_host] + byte] ? STAGED_OUT_OF_RANGE : status;
    }
    return status;
}
