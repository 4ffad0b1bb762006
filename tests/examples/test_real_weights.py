"""The examples on weights from the hub agree with the libraries that publish those."""

import json
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download

import ggpy as gg
from tests.measures import nmse

pytestmark = pytest.mark.peer


def test_sentences_of_any_length_get_the_published_embeddings(need):
    import transformers

    from examples.sentence_search import Embedder

    sentences = ["A cat sat down. " * count for count in (1, 9, 2, 99, 3, 1, 5, 7, 4)]
    repo = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(repo)
    inputs = tokenizer(
        sentences, padding=True, truncation=True, max_length=256, return_tensors="pt"
    )
    tokens = transformers.AutoModel.from_pretrained(repo)(**inputs)[0]
    sums = (tokens * inputs["attention_mask"][..., None]).sum(1)
    expected = (sums / sums.norm(dim=1, keepdim=True)).detach().numpy()
    assert nmse(Embedder(need("cpu"))(sentences), expected) < 1e-9


def test_resnet_gives_the_logits_of_transformers(need):
    import torch
    import transformers

    from examples.resnet import MEAN, REPO, STD, resnet50

    pixels = np.random.default_rng(0).integers(0, 256, (2, 224, 224, 3))
    scaled = torch.tensor((pixels / 255 - MEAN) / STD).float().permute(0, 3, 1, 2)
    expected = transformers.AutoModelForImageClassification.from_pretrained(REPO)(scaled).logits
    plan = gg.compile(resnet50(gg.input("pixels", pixels.shape)), need("cpu"))
    assert nmse(plan(pixels=pixels), expected.detach().numpy()) < 1e-9


def spoken(phonemes):
    """At 16 kHz."""
    import onnxruntime

    voice = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    settings = json.loads(Path(hf_hub_download(voice[0], f"{voice[1]}.json")).read_bytes())
    ids = [x for sound in f"^{phonemes}$" for x in (*settings["phoneme_id_map"][sound], 0)]
    inputs = {"input": [ids], "input_lengths": [len(ids)], "scales": [0.0, 1.0, 0.0]}
    audio = onnxruntime.InferenceSession(hf_hub_download(*voice)).run(None, inputs)[0].ravel()
    return np.fft.irfft(np.fft.rfft(audio), len(audio) * 16_000 // settings["audio"]["sample_rate"])


def test_whisper_hears_what_transformers_hears_in_each_30_seconds(need):
    import transformers

    from examples.whisper import RATE, REPO, SAMPLES, transcribe

    parts = [spoken(x) for x in ("ðə kwˈɪk bɹˈaʊn fˈɑːks.", "ɡˈʊd mˈɔːɹnɪŋ.")]  # noqa: RUF001
    processor = transformers.WhisperProcessor.from_pretrained(REPO)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(REPO)
    tokens = model.generate(**processor(parts, sampling_rate=RATE, return_tensors="pt"))
    expected = "".join(processor.batch_decode(tokens, skip_special_tokens=True)).strip()
    audio = np.r_[parts[0], np.zeros(SAMPLES - len(parts[0])), parts[1]]
    assert transcribe(audio, need("cpu")) == expected and "morning" in expected
