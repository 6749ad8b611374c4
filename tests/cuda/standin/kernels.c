/* Modules, launches and graphs. */
#include <stdlib.h>
#include <string.h>

#include "tests/cuda/standin/standin.h"

/* Every kernel claims a stack deeper than a new context has. */
enum { KERNEL_STACK_BYTES = 1536 };

struct CUmod_st {
    cu_context *context;
    ptx_module *code;
    cu_function *functions;
};

struct CUgraphExec_st {
    cu_graph graph;
};

cu_result cuModuleLoadData(cu_module **module, const void *image) {
    LOCKED;
    cu_context *context = current_context();
    device_finish(context);
    cu_result result = obstacle(context);
    if (result != CUDA_SUCCESS)
        return result;
    if ((uintptr_t)image % 8)
        return CUDA_ERROR_INVALID_IMAGE;
    *module = zeroed(sizeof **module);
    const char *error = ptx_load(image, context->capability, &(*module)->code);
    require(!error, "%s", error);
    (*module)->context = context;
    context->objects++;
    return CUDA_SUCCESS;
}

cu_result cuModuleUnload(cu_module *module) {
    LOCKED;
    cu_context *context = same_context(module->context);
    device_finish(context);
    while (module->functions) {
        cu_function *function = module->functions;
        module->functions = function->next;
        free(function);
    }
    ptx_unload(module->code);
    free(module);
    context->objects--;
    return context->failure;
}

cu_result cuModuleGetFunction(cu_function **function, cu_module *module, const char *name) {
    LOCKED;
    cu_context *context = same_context(module->context);
    device_finish(context);
    cu_result result = obstacle(context);
    ptx_kernel *code = ptx_find(module->code, name);
    if (result != CUDA_SUCCESS || !code)
        return result != CUDA_SUCCESS ? result : CUDA_ERROR_NOT_FOUND;
    *function = zeroed(sizeof **function);
    **function = (cu_function){.context = context, .code = code, .next = module->functions};
    snprintf((*function)->name, sizeof(*function)->name, "%s", name);
    module->functions = *function;
    return CUDA_SUCCESS;
}

cu_result cuFuncGetAttribute(int *value, unsigned attribute, cu_function *function) {
    LOCKED;
    require(attribute == CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES, "attribute %u is not known here", attribute);
    *value = KERNEL_STACK_BYTES;
    return obstacle(same_context(function->context));
}

cu_result cuLaunchKernel(cu_function *function, unsigned x, unsigned y, unsigned z, unsigned threads,
                         unsigned threads_y, unsigned threads_z, unsigned shared_bytes, cu_stream *stream,
                         void **parameters, void **extra) {
    LOCKED;
    require(stream && parameters && !extra && threads_y == 1 && threads_z == 1,
            "this launch is not known here");
    same_context(function->context);
    cu_context *context = same_context(stream->context);
    require(context->stack_bytes >= KERNEL_STACK_BYTES,
            "a launch would wait for the device to grow its stacks");
    require(x && y && z && threads, "%s is launched on an empty grid", function->name);
    cu_result result = obstacle(context);
    if (result != CUDA_SUCCESS)
        return result;

    task *launch = task_new(TASK_KERNEL, parameters[0], ptx_argument_bytes(function->code));
    launch->function = function;
    memcpy(launch->grid, (uint32_t[]){x, y, z}, sizeof launch->grid);
    launch->threads = threads;
    launch->shared_bytes = shared_bytes;
    context->counts.launches += !stream->capture;
    stream_add(stream, launch);
    return CUDA_SUCCESS;
}

cu_result cuStreamBeginCapture_v2(cu_stream *stream, unsigned mode) {
    LOCKED;
    cu_context *context = same_context(stream->context);
    require(mode == CU_STREAM_CAPTURE_MODE_RELAXED, "only a relaxed capture may change threads");
    require(!stream->capture, "a capture begins inside another");
    cu_result result = obstacle(context);
    if (result == CUDA_SUCCESS) {
        stream->capture = zeroed(sizeof *stream->capture);
        stream->capture->context = context;
        context->objects++;
    }
    return result;
}

static void empty_graph(cu_graph *graph) {
    for (task *item = graph->tasks.first, *next; item; item = next) {
        next = item->next;
        free(item);
    }
    graph->context->objects--;
}

cu_result cuStreamEndCapture(cu_stream *stream, cu_graph **graph) {
    LOCKED;
    cu_result result = obstacle(same_context(stream->context));
    require(stream->capture, "a capture ends that never began");
    *graph = result == CUDA_SUCCESS ? stream->capture : NULL;
    if (!*graph) {
        empty_graph(stream->capture);
        free(stream->capture);
    }
    stream->capture = NULL;
    return result;
}

cu_result cuGraphDestroy(cu_graph *graph) {
    LOCKED;
    empty_graph(graph);
    free(graph);
    return CUDA_SUCCESS;
}

static task *task_copy(const task *original) {
    task *copy = zeroed(sizeof *copy + original->payload_bytes);
    memcpy(copy, original, sizeof *copy + original->payload_bytes);
    return copy;
}

cu_result cuGraphInstantiateWithFlags(cu_executable **executable, cu_graph *graph, unsigned long long flags) {
    LOCKED;
    require(!flags, "the flags of a graph are not known here");
    cu_context *context = same_context(graph->context);
    device_finish(context);
    cu_result result = fault_strikes(FAULT_GRAPH) || locked_memory_is_exhausted() ? CUDA_ERROR_OUT_OF_MEMORY
                                                                                  : obstacle(context);
    if (result != CUDA_SUCCESS)
        return result;
    *executable = zeroed(sizeof **executable);
    (*executable)->graph.context = context;
    context->objects++;
    for (const task *item = graph->tasks.first; item; item = item->next)
        tasks_append(&(*executable)->graph.tasks, task_copy(item));
    return CUDA_SUCCESS;
}

static cu_result graph_obstacle(const cu_executable *executable, const cu_stream *stream) {
    require(!stream->capture, "a graph is given to a stream that is being captured");
    same_context(executable->graph.context);
    return obstacle(same_context(stream->context));
}

cu_result cuGraphUpload(cu_executable *executable, cu_stream *stream) {
    LOCKED;
    return graph_obstacle(executable, stream);
}

cu_result cuGraphLaunch(cu_executable *executable, cu_stream *stream) {
    LOCKED;
    cu_result result = graph_obstacle(executable, stream);
    if (result != CUDA_SUCCESS)
        return result;
    stream->context->counts.graph_launches++;
    for (const task *item = executable->graph.tasks.first; item; item = item->next) {
        task *copy = task_copy(item);
        copy->ends_call = !item->next;
        stream_add(stream, copy);
    }
    return CUDA_SUCCESS;
}

cu_result cuGraphExecDestroy(cu_executable *executable) {
    LOCKED;
    empty_graph(&executable->graph);
    free(executable);
    return CUDA_SUCCESS;
}
