"""ONNX Runtime's real CUDA provider on CUDA libraries that do nothing. It places a graph's nodes, and can run none."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import onnx
import onnxruntime

from slimgate.core.runtimes.onnx_runtime import GPU_SESSION, providers_of

PROVIDER = Path(onnxruntime.__file__).parent / "capi" / "libonnxruntime_providers_cuda.so"
_LIBRARIES = {"cublasLt": "libcublasLt", "cublas": "libcublas", "cudnn": "libcudnn", "cuda": "libcudart", "": "libcuda"}
# All others return 0, which is success.
_BODIES = {
    "cudaGetDeviceCount": "int cudaGetDeviceCount(int *count) { *count = 1; return 0; }",
    "cudaGetDevice": "int cudaGetDevice(int *device) { *device = 0; return 0; }",
    "cudaMalloc": "int cudaMalloc(void **at, size_t size) { *at = aligned_alloc(256, size + 256); return 0; }",
    "cudaMallocHost": "int cudaMallocHost(void **at, size_t size) { *at = aligned_alloc(256, size + 256); return 0; }",
    "cudaMemGetInfo": "int cudaMemGetInfo(size_t *free, size_t *all) { *free = *all = 1UL << 34; return 0; }",
    "cudnnGetVersion": "size_t cudnnGetVersion() { return 92400; }",
}


def build(folder):
    def output(*command):
        return subprocess.check_output([*command, PROVIDER], text=True)

    needed = [*re.findall(r"\[(libcu\S+)\]", output("readelf", "--dynamic")), "libcudnn.so.9"]
    symbols = set(re.findall(r" ((?:__)?cu[a-zA-Z]\w+)", output("nm", "--dynamic", "--undefined-only")))
    # cuDNN is opened while running, by name.
    symbols |= {x.decode() for x in re.findall(rb"\0(cudnn[A-Z]\w+)(?=\0)", PROVIDER.read_bytes())}
    for library in needed:
        own = [x for x in symbols if library.startswith(_library_of(x) + ".")]
        source = "\n".join(["#include <stdlib.h>", *(_BODIES.get(x, f"long {x}() {{ return 0; }}") for x in own)])
        options = ["-shared", "-fPIC", f"-Wl,-soname,{library},--default-symver", "-o", folder / library]
        subprocess.run(["gcc", "-x", "c", "-", *options], input=source, text=True, check=True)
    return folder


def _library_of(symbol):
    return next(library for start, library in _LIBRARIES.items() if symbol.lstrip("_").startswith(start))


def place(libraries, files):
    """Takes each file's path and the provider's options. Gives what `_place` does for each."""
    result = subprocess.run(
        [sys.executable, "-P", __file__],
        input=json.dumps(files),
        env=os.environ | {"LD_LIBRARY_PATH": str(libraries)},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout.splitlines()[-1])


def _place(path, provider_options):
    """The operators that would run, and the providers in the order in which slimgate reports them."""
    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = f"{path}.placed", 4
    for key, value in GPU_SESSION.items():
        options.add_session_config_entry(key, value)
    try:
        providers = [("CUDAExecutionProvider", provider_options)]
        session = onnxruntime.InferenceSession(path, options, providers, enable_fallback=False)
    except Exception as error:
        return {"refused": str(error)}
    operators = [f"{node.domain}:{node.op_type}".lstrip(":") for node in onnx.load(f"{path}.placed").graph.node]
    return {"operators": operators, "providers": list(providers_of(session))}


if __name__ == "__main__":
    print(json.dumps([_place(*file) for file in json.load(sys.stdin)]))
