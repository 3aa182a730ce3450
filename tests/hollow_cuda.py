"""ONNX Runtime's real CUDA provider on CUDA libraries that compute nothing.

The provider places a graph's nodes, picks their kernels and checks their shapes. All values are garbage.
"""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

from slimgate.core.runtimes.onnx_runtime import GPU_SESSION, providers_of, with_blank_cache
from slimgate.core.serving.graphs import PAST

PROVIDER = Path(onnxruntime.__file__).parent / "capi" / "libonnxruntime_providers_cuda.so"
_LIBRARIES = {"cublasLt": "libcublasLt", "cublas": "libcublas", "cudnn": "libcudnn", "cuda": "libcudart", "": "libcuda"}
_ALLOCATE = "(void **at, size_t size) { *at = aligned_alloc(256, size + 256); memset(*at, 0, size); return 0; }"
_COPY = "(void *to, void *from, size_t size) { memmove(to, from, size); return 0; }"
_CREATE = "(void **handle) { *handle = calloc(1, 256); return 0; }"
# All others return 0, which is success.
_BODIES = {
    "cudaGetDeviceCount": "(int *count) { *count = 1; return 0; }",
    "cudaGetDevice": "(int *device) { *device = 0; return 0; }",
    "cudaGetDeviceProperties": "(struct cudaDeviceProp *found) { *found = card(); return 0; }",
    "cudaDeviceGetAttribute": "(int *value, int which) { *value = attribute(which); return 0; }",
    **dict.fromkeys(("cudaMalloc", "cudaMallocHost", "cudaHostAlloc"), _ALLOCATE),
    **dict.fromkeys(("cudaFree", "cudaFreeHost"), "(void *at) { free(at); return 0; }"),
    **dict.fromkeys(("cudaMemcpy", "cudaMemcpyAsync"), _COPY),
    "cudaMemGetInfo": "(size_t *free, size_t *all) { *free = *all = 1UL << 34; return 0; }",
    "cudaStreamIsCapturing": "(void *stream, int *status) { *status = 0; return 0; }",
    "cudnnGetVersion": "() { return 92400; }",
}
# As sm_75 it has the shared memory of a T4, and as sm_89 that of an L4. The numbers are those of `cudaDeviceAttr`.
_CARD = """
static struct cudaDeviceProp card() {
    int sm = atoi(getenv("HOLLOW_SM"));
    size_t shared = sm < 80 ? 65536 : 101376;
    return (struct cudaDeviceProp) {
        .major = sm / 10, .minor = sm % 10, .multiProcessorCount = 58, .warpSize = 32, .totalGlobalMem = 1UL << 34,
        .maxThreadsPerBlock = 1024, .maxThreadsPerMultiProcessor = 1024, .maxThreadsDim = {1024, 1024, 64},
        .maxGridSize = {2147483647, 65535, 65535}, .sharedMemPerBlock = 49152, .sharedMemPerBlockOptin = shared,
        .sharedMemPerMultiprocessor = shared, .regsPerBlock = 65536, .regsPerMultiprocessor = 65536,
    };
}
static int attribute(int which) {
    struct cudaDeviceProp it = card();
    int values[256] = {
        [1] = it.maxThreadsPerBlock, [8] = it.sharedMemPerBlock, [10] = it.warpSize, [16] = it.multiProcessorCount,
        [39] = it.maxThreadsPerMultiProcessor, [75] = it.major, [76] = it.minor,
        [81] = it.sharedMemPerMultiprocessor, [97] = it.sharedMemPerBlockOptin,
    };
    return values[which];
}
"""


def _prelude():
    """The layout of a card's properties comes from the header in NVIDIA's wheel."""
    (header,) = PROVIDER.parents[2].glob("nvidia/*/include/driver_types.h")
    fields = re.search(r"struct __device_builtin__ cudaDeviceProp\s*(\{.*?\n\});", header.read_text(), re.DOTALL)[1]
    includes = "#include <stdlib.h>\n#include <string.h>\ntypedef struct { char bytes[16]; } cudaUUID_t;"
    return f"{includes}\nstruct cudaDeviceProp {fields};\n{_CARD}"


def _function(name):
    return f"long {name}" + _BODIES.get(
        name, _CREATE if "Create" in name and "Backend" not in name else "() { return 0; }"
    )


def build(folder):
    def output(*command):
        return subprocess.check_output([*command, PROVIDER], text=True)

    needed = [*re.findall(r"\[(libcu\S+)\]", output("readelf", "--dynamic")), "libcudnn.so.9"]
    symbols = set(re.findall(r" ((?:__)?cu[a-zA-Z]\w+)", output("nm", "--dynamic", "--undefined-only")))
    # cuDNN and parts of the driver are opened while running, by name.
    symbols |= {x.decode() for x in re.findall(rb"\0(cu(?:dnn)?[A-Z]\w+)(?=\0)", PROVIDER.read_bytes())}
    for library in needed:
        own = [x for x in symbols if library.startswith(_library_of(x) + ".")]
        source = "\n".join([_prelude(), *map(_function, own)])
        options = ["-shared", "-fPIC", f"-Wl,-soname,{library},--default-symver", "-o", folder / library]
        subprocess.run(["gcc", "-x", "c", "-", *options], input=source, text=True, check=True)
    return folder


def _library_of(symbol):
    return next(library for start, library in _LIBRARIES.items() if symbol.lstrip("_").startswith(start))


def place(libraries, files):
    """Takes each file's path and the provider's options. Gives what `_place` does for each."""
    return _in_own_process(libraries, 89, "_place", files)


def run(libraries, sm, files):
    """Takes the path of each file, and its shapes. Gives what `_run` does for each."""
    return _in_own_process(libraries, sm, "_run", files)


def _in_own_process(libraries, sm, function, jobs):
    result = subprocess.run(
        [sys.executable, "-P", __file__, function],
        input=json.dumps(jobs),
        env=os.environ | {"LD_LIBRARY_PATH": str(libraries), "HOLLOW_SM": str(sm)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


def _open(path, provider_options):
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = f"{path}.placed", 4
    for key, value in GPU_SESSION.items():
        options.add_session_config_entry(key, value)
    providers = [("CUDAExecutionProvider", provider_options)]
    return onnxruntime.InferenceSession(path, options, providers, enable_fallback=False)


def _place(path, provider_options):
    """The operators that would run, and the providers in the order in which slimgate reports them."""
    try:
        session = _open(path, provider_options)
    except Exception as error:
        return {"refused": str(error)}
    operators = [f"{node.domain}:{node.op_type}".lstrip(":") for node in onnx.load(f"{path}.placed").graph.node]
    return {"operators": operators, "providers": list(providers_of(session))}


def _run(path, shapes):
    """The refusal of each shape that has one. A shape is the batch, the new tokens and the cached ones."""
    session, refusals = _open(path, {}), {}
    assert session.get_providers()[0] == "CUDAExecutionProvider"
    names = [tensor.name for tensor in session.get_inputs() if tensor.type == "tensor(int64)"]
    maps = [tensor for tensor in session.get_inputs() if tensor.name not in names and not tensor.name.startswith(PAST)]
    for batch, new, cached in shapes:
        arrays = {name: np.ones((batch, new + cached if "mask" in name else new), np.int64) for name in names}
        arrays |= {x.name: np.zeros((batch, *x.shape[1:]), "f2" if "16" in x.type else "f4") for x in maps}
        try:
            session.run(None, with_blank_cache(session, arrays))
        except Exception as error:
            refusals[f"{batch} × {new} after {cached}"] = str(error)
    return refusals


if __name__ == "__main__":
    print(json.dumps([globals()[sys.argv[1]](*job) for job in json.load(sys.stdin)]))
