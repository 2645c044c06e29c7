"""Speaks phonemes to a WAV file with a Piper voice: python speak.py [FILE [PHONEMES]]

The phonemes are in eSpeak's IPA, as `espeak-ng -q --ipa "a sentence"` prints them.
"""

import json
import sys
import wave
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

import staged

VOICE = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
SENTENCE = "ðə kwˈɪk bɹˈaʊn fˈɑːks dʒˈʌmps ˌoʊvɚ ðə lˈeɪzi dˈɑːɡ."  # noqa: RUF001


def speak(path="speech.wav", phonemes=SENTENCE):
    model = staged.onnx.load(hf_hub_download(*VOICE))
    config = json.loads(Path(hf_hub_download(VOICE[0], f"{VOICE[1]}.json")).read_bytes())
    if unknown := set(phonemes) - set(config["phoneme_id_map"]):
        sys.exit(f"This voice has no phoneme {min(unknown)!r}.")
    # Marks for the start and the end, and a blank between any two symbols.
    ids = np.array([[n for x in "_".join(f"^{phonemes}$") for n in config["phoneme_id_map"][x]]])
    scales = [config["inference"][name] for name in ("noise_scale", "length_scale", "noise_w")]

    voice = staged.compile(model.apply, shapes=model.shapes)
    inputs = ids, np.array([ids.size]), np.float32(scales)
    samples = voice(staged.freeze(model.params), *inputs).ravel()

    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, rate := config["audio"]["sample_rate"], 0, "NONE", ""))
        file.writeframes((samples.clip(-1, 1) * 32767).astype("<i2").tobytes())
    print(f"{path}: {samples.size / rate:.1f} s")


if __name__ == "__main__":
    speak(*sys.argv[1:])
