"""From the bytes of a recording to its samples, and from those to what a speech model reads."""

import functools
import io
from collections.abc import Mapping
from typing import IO, Any

import numpy as np

# FFmpeg also reads playlists, which would make it open the files and addresses that a request names.
_CONTAINERS = "wav,w64,aiff,flac,mp3,ogg,mov,aac,matroska"
_HIGHEST_HERTZ = 8000
_LOWEST_LEVEL, _DYNAMIC_RANGE = -10, 8  # Both are in powers of ten.
# Slaney's mel scale is linear up to the knee, and logarithmic above it.
_KNEE_HERTZ, _KNEE_MELS, _LOG_STEP = 1000, 15, np.log(6.4) / 27


def open_container(file: IO[bytes]) -> Any:
    """Tags are often in a legacy encoding, and none is needed."""
    import av

    return av.open(file, "r", options={"format_whitelist": _CONTAINERS}, metadata_errors="ignore")


def decode(content: bytes, rate: int, most_seconds: float) -> np.ndarray:
    """The mean of the channels, at `rate` samples a second. Raises a ValueError that gives the cause."""
    import av

    pieces, count = [], 0
    try:
        with open_container(io.BytesIO(content)) as container:
            if not container.streams.audio:
                raise ValueError("it has no sound")
            resampler = av.AudioResampler("flt", rate=rate, frame_size=rate)
            for frame in _frames_then_end(container):
                for resampled in resampler.resample(frame):
                    pieces.append(resampled.to_ndarray().reshape(resampled.samples, -1).mean(1))
                    count += resampled.samples
                if count > most_seconds * rate:
                    raise ValueError(f"it lasts over {most_seconds:g} s, which is the most that this model takes")
    except av.FFmpegError as error:
        raise ValueError("it is damaged, or no recording" if content else "it is empty") from error
    if not count:
        raise ValueError("it has no sound")
    samples = np.concatenate(pieces)
    if not np.isfinite(samples).all():
        raise ValueError("some of its samples are not finite")
    return samples


def _frames_then_end(container: Any) -> Any:
    """Yields the frames and then None, which tells the resampler to give what it still holds."""
    yield from container.decode(audio=0)
    yield None


def standardised(samples: np.ndarray) -> np.ndarray:
    return (samples - samples.mean()) / np.sqrt(samples.var() + 1e-7)


def log_mel(samples: np.ndarray, rules: Mapping[str, Any]) -> np.ndarray:
    """Whisper's features, as (frame, bin). A short recording is followed by silence up to the model's window."""
    size, hop = rules["n_fft"], rules["hop_length"]
    length = max(len(samples), rules["window_frames"] * hop)
    padded = np.pad(np.pad(samples, (0, length - len(samples))), size // 2, "reflect")
    # Only the frames that reach into the recording need a transform. The others have no power.
    sounding = min(length // hop, (len(samples) + size // 2) // hop + 1)
    frames = np.lib.stride_tricks.sliding_window_view(padded, size)[::hop][:sounding]
    spectrum = np.fft.rfft(frames * np.hanning(size + 1)[:-1].astype(np.float32))
    power = np.ascontiguousarray((spectrum.real**2 + spectrum.imag**2).T)

    # Each filter covers a few frequencies. A matrix product would also start the threads of NumPy's own BLAS.
    filters = _mel_filters(rules["mel_bins"], size, rules["sampling_rate"])
    mels = np.stack([(weights[band, None] * power[band]).sum(0) for weights, band in ((x, x > 0) for x in filters)], 1)
    levels = np.full((length // hop, rules["mel_bins"]), _LOWEST_LEVEL, np.float32)
    levels[:sounding] = np.log10(np.maximum(mels, 10.0**_LOWEST_LEVEL))
    return (np.maximum(levels, levels.max() - _DYNAMIC_RANGE) + 4) / 4


@functools.cache
def _mel_filters(bins: int, size: int, rate: int) -> np.ndarray:
    """Triangles of equal area, as (mel bin, frequency)."""
    mels = np.linspace(0, _KNEE_MELS + np.log(_HIGHEST_HERTZ / _KNEE_HERTZ) / _LOG_STEP, bins + 2)
    corners = _KNEE_HERTZ * np.where(mels < _KNEE_MELS, mels / _KNEE_MELS, np.exp(_LOG_STEP * (mels - _KNEE_MELS)))
    hertz = np.linspace(0, rate // 2, size // 2 + 1)
    triangles = [np.interp(hertz, corners[start : start + 3], [0, 1, 0]) for start in range(bins)]
    return (np.stack(triangles) * 2 / (corners[2:] - corners[:-2])[:, None]).astype(np.float32)
