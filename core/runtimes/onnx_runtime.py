"""ONNX Runtime on CPU and CUDA: the providers that a workload takes, and what they really ran."""

import atexit
import functools
import gc
import hashlib
import importlib.util
import json
import shutil
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from onnxruntime import OrtValue
from onnxruntime.capi import onnxruntime_pybind11_state as state

from slimgate.core.base.errors import InputError
from slimgate.core.base.process_memory import release_freed
from slimgate.core.config.recipe import WEIGHTS_ONLY, Precision, Workload
from slimgate.core.models.onnx_file import OnnxFile, join_outputs
from slimgate.core.runtimes.decoder.last_logits import with_all_logits
from slimgate.core.runtimes.runtime import Execution, Runtime
from slimgate.core.runtimes.tuning import Tuning
from slimgate.core.serving.graphs import MAIN, PAST, PRESENT
from slimgate.core.serving.sequence_models import SOURCE, STEPS, SequenceModel
from slimgate.core.serving.sequences import open_sequence_model

CPU, CUDA, TENSORRT = "CPUExecutionProvider", "CUDAExecutionProvider", "TensorrtExecutionProvider"
# The providers come in order of preference, each with its options.
Providers = dict[str, dict[str, str]]
# What a kernel raises when it meets a shape or a card that it was not written for. Bound calls raise the first.
KERNEL_ERRORS = (
    RuntimeError,
    state.EPFail,
    state.Fail,
    state.InvalidArgument,
    state.NotImplemented,
    state.RuntimeException,
)
# The runtime would round the biases of an int8 file to int32, which neither CUDA nor TensorRT dequantizes.
GPU_SESSION = {"optimization.disable_specified_optimizers": "WeightBiasQuantization"}
_ERRORS_ONLY = 3
_ENGINE_TOLERANCE = 0.2  # Far above what rounding does, in int8 too. An overflow gives all or more.


def plain_providers(device: str) -> Providers:
    return {CUDA if device == "cuda" else CPU: {}}


def provider_names(workload: Workload) -> list[str]:
    """What TensorRT cannot run falls to CUDA, where it would otherwise fall to the CPU."""
    providers = list(plain_providers(workload.device))
    return [TENSORRT, *providers] if workload.tensorrt else providers


def choose_providers(onnx: OnnxFile, workload: Workload, precision: Precision) -> Providers:
    providers: Providers = {name: {} for name in provider_names(workload)}
    if workload.device == "cpu":
        return providers
    tuning = Tuning.of(onnx)
    if workload.tensorrt:
        if precision == "int8" and (tuning.operators != "standard" or _has_unsigned_activations(onnx)):
            raise InputError("This int8 file is for CPUs. For TensorRT, compress again with workload.tensorrt=true.")
        providers[TENSORRT] = {
            "trt_fp16_enable": str(precision != "fp32"),  # In int8, this is for the layers between the quantized ones.
            "trt_int8_enable": str(precision == "int8"),
            "trt_layer_norm_fp32_fallback": "True",  # TensorRT chooses each layer's precision, whatever the file says.
            "trt_cuda_graph_enable": str(workload.cuda_graphs),
            # The timer loads each model several times, and an engine takes minutes to build. The provider names
            # an engine after the graph's nodes, which two plans share, so each file gets a folder of its own.
            "trt_engine_cache_enable": "True",
            "trt_engine_cache_path": str(
                _engines() / hashlib.sha256(b"".join(hashlib.sha256(x).digest() for x in onnx.contents())).hexdigest()
            ),
            "trt_timing_cache_enable": "True",
            "trt_timing_cache_path": str(_engines()),
        }
    else:
        wanted = {"enable_cuda_graph": workload.cuda_graphs, "prefer_nhwc": tuning.nhwc}
        providers[CUDA] = {option: "1" for option, is_on in wanted.items() if is_on}
    return providers


def _has_unsigned_activations(onnx: OnnxFile) -> bool:
    graph = onnx.graph().graph
    is_dynamic = any("DynamicQuantize" in node.op_type for node in graph.node)
    return is_dynamic or any(x.data_type == x.UINT8 for x in graph.initializer)


def computed_on_cpu(trace: Path) -> list[str]:
    """The nodes in a session's profile that did arithmetic on the CPU.

    Nodes with integer results are left out: the runtime puts the arithmetic of shapes there on purpose.
    """
    nodes = {}
    for event in json.loads(trace.read_text()):
        details = event.get("args") or {}
        types = [name for output in details.get("output_type_shape", ()) for name in output]
        if details.get("provider") == CPU and any("float" in name or name == "double" for name in types):
            nodes[event["name"].removesuffix("_kernel_time")] = details["op_name"]
    return [f"{name} ({operation})" for name, operation in nodes.items()]


@functools.cache
def _engines() -> Path:
    folder = tempfile.mkdtemp(prefix="slimgate-engines-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


class OnnxRuntime(Runtime):
    def precisions(self, device: str) -> tuple[Precision, ...]:
        return "fp32", "fp16" if device == "cuda" else "int8", *WEIGHTS_ONLY

    def runner(self, model: Any, workload: Workload, example: dict[str, np.ndarray]) -> Any:
        return self.runners(model, workload, [example])[0]

    def runners(self, model: Any, workload: Workload, examples: list[dict[str, np.ndarray]]) -> list[Any]:
        if STEPS in examples[0]:
            graphs = open_graphs(model.onnx, workload.threads)
            sequence_model = open_sequence_model(model.spec.portable_preprocessing(), {}, graphs)
            return [RequestRunner(sequence_model, example) for example in examples]
        first = OnnxRunner(model.onnx, model.precision, workload, examples[0])
        shared = first.session
        return [first, *(OnnxRunner(model.onnx, model.precision, workload, x, session=shared) for x in examples[1:])]

    def predictor(self, model: Any, device: str, threads: int) -> Callable[[dict[str, np.ndarray]], np.ndarray]:
        providers = choose_providers(model.onnx, Workload.model_validate({"device": device}), model.precision)
        session = open_session(with_all_logits(model.onnx), device, threads, providers)
        names = [output.name for output in _answers(session, session.get_outputs())]
        return lambda arrays: join_outputs(session.run(names, with_blank_cache(session, arrays)))

    def describe(self, model: Any, workload: Workload, example: dict[str, np.ndarray]) -> Execution:
        providers = providers_of(self.runner(model, workload, example).session)
        if list(providers) == [CPU]:
            return Execution(providers=providers, cpu_nodes=[])
        with tempfile.TemporaryDirectory() as folder:
            # A replayed graph shows no nodes.
            eager = workload.model_copy(update={"cuda_graphs": False})
            runner = OnnxRunner(model.onnx, model.precision, eager, example, Path(folder, "trace"))
            runner.run()
            if workload.tensorrt:
                plain = self.runner(model, eager.model_copy(update={"tensorrt": False}), example)
                plain.run()
                check_engine(*(join_outputs(_answers(x.session, x.outputs())) for x in (runner, plain)))
            return Execution(providers=providers, cpu_nodes=computed_on_cpu(Path(runner.session.end_profiling())))


def _answers(session: onnxruntime.InferenceSession, outputs: list[Any]) -> list[Any]:
    """Drops the cache, which follows the logits among the outputs."""
    return outputs[:1] if any(tensor.name.startswith(PAST) for tensor in session.get_inputs()) else outputs


def check_engine(actual: np.ndarray, expected: np.ndarray) -> None:
    """Accuracy is scored with the CUDA provider, as TensorRT would build an engine for each shape of a batch."""
    error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    if not error <= _ENGINE_TOLERANCE:
        raise InputError(
            f"TensorRT's engine differs from the file that was scored by {error:.0%}, so the scores would not hold. "
            "Use a higher precision, or turn workload.tensorrt off."
        )


def providers_of(session: onnxruntime.InferenceSession) -> Providers:
    options = session.get_provider_options()  # These come in the order of the alphabet.
    return {name: options[name] for name in session.get_providers()}


def open_session(
    onnx: OnnxFile, device: str, threads: int, providers: Providers | None = None, trace: Path | None = None
) -> onnxruntime.InferenceSession:
    options, providers = onnxruntime.SessionOptions(), providers or plain_providers(device)
    options.intra_op_num_threads = threads
    options.log_severity_level = _ERRORS_ONLY
    # An idle session would otherwise spin, and take cores from the one being timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    for key, value in GPU_SESSION.items() if device == "cuda" else ():
        options.add_session_config_entry(key, value)
    if trace:
        options.enable_profiling, options.profile_file_prefix = True, str(trace)
    _check_providers(providers, onnxruntime.get_available_providers())
    if device == "cuda":
        onnxruntime.preload_dlls()
    if TENSORRT in providers:
        _load_tensorrt()
    if onnx.is_split:  # Its session is a run's peak.
        gc.collect()  # The graphs that were written have cycles, and hold their weights.
        release_freed()
    try:
        session = onnxruntime.InferenceSession(onnx.path, options, list(providers.items()), enable_fallback=False)
    except Exception as error:
        if device == "cpu":
            raise
        # Such as a missing library, or a CUDA graph of a model that has nodes on the CPU.
        raise InputError(f"ONNX Runtime cannot use {next(iter(providers))} for this model: {error}") from error
    # The GPU wheel lists CUDA and TensorRT on any machine, and leaves out one that fails to start.
    _check_providers(providers, session.get_providers())
    return session


def open_graphs(onnx: OnnxFile, threads: int) -> dict[str, onnxruntime.InferenceSession]:
    """All of a bundle's, on the CPU."""
    return {name: open_session(file, "cpu", threads) for name, file in onnx.by_graph.items()}


def _load_tensorrt() -> None:
    """Its wheel puts the libraries where the loader does not look, and loads them on import."""
    if importlib.util.find_spec("tensorrt_libs"):
        importlib.import_module("tensorrt_libs")


def _check_providers(wanted: Providers, present: list[str]) -> None:
    if missing := [name for name in wanted if name not in present]:
        raise InputError(f"ONNX Runtime cannot use {missing[0]} on this machine. `slimgate doctor` says why.")


def run_session(session: onnxruntime.InferenceSession, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    return dict(
        zip((x.name for x in session.get_outputs()), session.run(None, with_blank_cache(session, arrays)), strict=True)
    )


def with_blank_cache(session: onnxruntime.InferenceSession, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """For a file with a cache, adds a cache of zeros for the tokens that the mask has beyond the ids."""
    past = [tensor for tensor in session.get_inputs() if tensor.name.startswith(PAST) and tensor.name not in arrays]
    if not past:
        return arrays
    ids = arrays["input_ids"]
    batch, length = len(ids), arrays.get("attention_mask", ids).shape[1] - ids.shape[1]
    return arrays | {x.name: np.zeros((batch, x.shape[1], length, x.shape[3]), np.float32) for x in past}


class RequestRunner:
    """A whole request: the features, the encoder, and the search with all of its decoding steps."""

    def __init__(self, model: SequenceModel, example: dict[str, np.ndarray]) -> None:
        self._model, self._source, self._steps = model, example[SOURCE], int(example[STEPS])
        self.session = model.graphs[MAIN]

    def run(self) -> None:
        self._model.write(self._source, self._steps)

    def synchronize(self) -> None:
        pass


class OnnxRunner:
    def __init__(
        self,
        onnx: OnnxFile,
        precision: Precision,
        workload: Workload,
        example: dict[str, np.ndarray],
        trace: Path | None = None,
        session: onnxruntime.InferenceSession | None = None,
    ) -> None:
        device, providers = workload.device, choose_providers(onnx, workload, precision)
        self.session = session or open_session(onnx, device, workload.threads, providers, trace)
        self._binding, inputs = self.session.io_binding(), with_blank_cache(self.session, example)
        shares_cache = Tuning.among(self.session.get_modelmeta().custom_metadata_map).operators == "cached"
        if shares_cache:  # It has room for the new tokens, as that of a server has.
            room = [(0, 0), (0, 0), (0, next(iter(example.values())).shape[1]), (0, 0)]
            inputs = inputs | {name: np.pad(x, room) for name, x in inputs.items() if name.startswith(PAST)}
        self._inputs = {name: OrtValue.ortvalue_from_numpy(array, device, 0) for name, array in inputs.items()}
        for name, value in self._inputs.items():
            self._binding.bind_ortvalue_input(name, value)
        names = [output.name for output in self.session.get_outputs()]
        if workload.cuda_graphs:
            # A graph replays on the addresses of its first run, so another session finds the outputs' shapes.
            arrays = open_session(onnx, device, workload.threads).run(names, inputs)
            self._outputs = [OrtValue.ortvalue_from_numpy(array, device, 0) for array in arrays]
            for name, value in zip(names, self._outputs, strict=True):
                self._binding.bind_ortvalue_output(name, value)
        else:
            for name in names:
                if shares_cache and name.startswith(PRESENT):
                    self._binding.bind_ortvalue_output(name, self._inputs[name.replace(PRESENT, PAST)])
                else:
                    self._binding.bind_output(name, device)

    def run(self) -> None:
        self.session.run_with_iobinding(self._binding)

    def synchronize(self) -> None:
        self._binding.synchronize_outputs()

    def outputs(self) -> list[np.ndarray]:
        self.synchronize()
        return self._binding.copy_outputs_to_cpu()
