"""Transcribe speech, with Whisper written in ggpy's ops. It needs soundfile, to read the audio.

python examples/whisper.py speech.wav
"""

import json
import sys
from pathlib import Path

import numpy as np
import soundfile
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tokenizers import Tokenizer

import ggpy as gg

REPO, LAYERS, WIDTH, HEAD = "openai/whisper-tiny", 4, 384, 64
RATE, SAMPLES, WINDOW, HOP, MAX_TOKENS = 16_000, 480_000, 400, 160, 448
END, START, TRANSCRIBE, NO_TIMES = 50257, 50258, 50359, 50363
arrays = load_file(hf_hub_download(REPO, "model.safetensors"))
w = {name.removeprefix("model."): gg.const(x) for name, x in arrays.items()}
settings = json.loads(Path(hf_hub_download(REPO, "preprocessor_config.json")).read_bytes())


def linear(x: gg.Tensor, name: str) -> gg.Tensor:
    return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)


def norm(x: gg.Tensor, name: str) -> gg.Tensor:
    return gg.norm(x, 1e-5) * w[f"{name}.weight"] + w[f"{name}.bias"]


def attend(x: gg.Tensor, k: gg.Tensor, v: gg.Tensor, name: str, **seen: gg.Tensor) -> gg.Tensor:
    heads = (y.reshape(1, len(y), -1, HEAD) for y in (linear(x, f"{name}.q_proj"), k, v))
    out = gg.flash_attn_ext(*(y.swapaxes(1, 2) for y in heads), **seen)
    return linear(out.reshape(x.shape), f"{name}.out_proj")


def mlp(x: gg.Tensor, name: str) -> gg.Tensor:
    up = linear(norm(x, f"{name}.final_layer_norm"), f"{name}.fc1")
    return linear(gg.gelu_erf(up), f"{name}.fc2")


def encoded(audio: gg.Tensor) -> gg.Tensor:
    waves = np.fft.rfft(np.diag(np.hanning(WINDOW + 1)[:-1])).T[:, None]
    padded = gg.pad_reflect_1d(audio, WINDOW // 2, WINDOW // 2 - 1)[None, None]
    real, imaginary = (gg.conv(padded, part, stride=HOP) for part in (waves.real, waves.imag))
    mel = np.array(settings["mel_filters"]) @ (real**2 + imaginary**2)
    mel = gg.log(gg.maximum(mel, 1e-10)) / np.log(10)
    x = gg.maximum(mel, mel.max() - 8) / 4 + 1
    for stride in (1, 2):
        kernel, bias = (w[f"encoder.conv{stride}.{part}"] for part in ("weight", "bias"))
        x = gg.gelu_erf(gg.conv(x, kernel, bias, stride=stride, padding=1))
    x = x[0].T + w["encoder.embed_positions.weight"]
    for name in (f"encoder.layers.{layer}" for layer in range(LAYERS)):
        y = norm(x, f"{name}.self_attn_layer_norm")
        k, v = (linear(y, f"{name}.self_attn.{part}_proj") for part in "kv")
        x = x + attend(y, k, v, f"{name}.self_attn")
        x = x + mlp(x, name)
    return norm(x, "encoder.layer_norm")


def transcribe(audio: np.ndarray, backend: str | None = None) -> str:
    """One plan stores each 30 seconds as keys and values, and another decodes a token."""
    sound, heard, cached = encoded(gg.input("audio", SAMPLES)), {}, {}
    token, at = gg.input("token", 1, int), gg.input("at", 1, int)
    x = w["decoder.embed_tokens.weight"][token] + w["decoder.embed_positions.weight"][at]
    for name in (f"decoder.layers.{layer}" for layer in range(LAYERS)):
        y, own, cross = norm(x, f"{name}.self_attn_layer_norm"), [], []
        for part in "kv":
            cache, held = gg.state(np.zeros((MAX_TOKENS, WIDTH))), gg.state(np.zeros(sound.shape))
            cached[cache] = gg.set_rows(cache, linear(y, f"{name}.self_attn.{part}_proj"), at)
            heard[held] = linear(sound, f"{name}.encoder_attn.{part}_proj")
            own, cross = [*own, cached[cache]], [*cross, held]
        x = x + attend(y, *own, f"{name}.self_attn", positions=at[None])
        x = x + attend(norm(x, f"{name}.encoder_attn_layer_norm"), *cross, f"{name}.encoder_attn")
        x = x + mlp(x, name)
    best = gg.argmax(linear(norm(x, "decoder.layer_norm"), "decoder.embed_tokens"))
    listen, step = gg.compile([], backend, updates=heard), gg.compile(best, backend, updates=cached)
    tokens = []
    for part in np.split(audio, range(SAMPLES, len(audio), SAMPLES)):
        listen(audio=np.pad(part, (0, SAMPLES - len(part))))
        said, forced = [START], {2: TRANSCRIBE, 3: NO_TIMES}  # it chooses token 1, the language
        while said[-1] != END and len(said) < MAX_TOKENS:
            said.append(forced.get(len(said), step(token=said[-1:], at=[len(said) - 1]).item()))
        tokens += said
    return Tokenizer.from_file(hf_hub_download(REPO, "tokenizer.json")).decode(tokens).strip()


if __name__ == "__main__":
    channels, rate = soundfile.read(sys.argv[1], always_2d=True)
    spectrum = np.fft.rfft(channels.mean(axis=1), norm="forward")
    print(transcribe(np.fft.irfft(spectrum, len(channels) * RATE // rate, norm="forward")))
