import gc
import io
import os
import threading
import tracemalloc
import wave

import numpy as np
import psutil
import pytest
from transformers import WhisperFeatureExtractor

from qiln.errors import RequestError, UnsupportedError
from qiln.media.audio import reading
from qiln.media.audio.pauses import cut_at_pauses, is_silent
from qiln.media.audio.reading import RATE, Recording, TooLong, read_samples
from qiln.media.audio.whisper import log_mel
from tests.support.audio import bursts, encoded

FILES = {
    "wav": ("wav", "pcm_s16le", 44100, 2),
    "telephone": ("wav", "pcm_mulaw", 8000, 1),
    "24-bit": ("wav", "pcm_s24le", 96000, 1),
    "surround": ("flac", "flac", 48000, 6),
    "mp3": ("mp3", "libmp3lame", 44100, 2),
    "ogg": ("ogg", "libopus", 48000, 1),
    "m4a": ("ipod", "aac", 44100, 1),
    "webm": ("webm", "libopus", 48000, 2),
}


def file_of(kind, seconds=3, **options):
    container, codec, rate, channels = FILES[kind]
    return encoded([bursts(seconds, rate=rate)] * channels, container, codec, rate, **options)


@pytest.mark.parametrize("kind", FILES)
def test_every_kind_of_file_gives_the_same_samples(kind):
    recording, expected = Recording(file_of(kind)), bursts(3)
    samples = np.concatenate(list(recording.blocks(5000)))
    assert abs(len(samples) - len(expected)) < 400 and recording.damage is None
    count = min(len(samples), len(expected))
    assert np.std(samples[:count] - expected[:count]) < 0.1 * np.std(expected)


def test_a_plain_wav_file_is_read_exactly_however_it_is_given(tmp_path):
    levels, path = (bursts(1) * 2**15).astype(np.int16), tmp_path / "misnamed.mp3"
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes(levels.tobytes())
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(target=pipe.write_bytes, args=[path.read_bytes()], daemon=True).start()
    data = path.read_bytes()
    for given in (path, str(path), data, io.BytesIO(data), pipe, levels, levels[None] / 2**15):
        recording = Recording(given)
        recording.check()
        assert np.array_equal(np.concatenate(list(recording.blocks())), levels / 2**15)


def test_a_voice_in_one_channel_is_heard():
    samples = read_samples(encoded([np.zeros(RATE), bursts(1)]))
    assert np.allclose(samples, bursts(1) / 2, atol=1e-4)


def test_a_browsers_live_recording_has_no_length_and_is_whole():
    recording = Recording(file_of("webm", live="1"))
    assert sum(map(len, recording.blocks())) == pytest.approx(3 * RATE, abs=400)
    assert recording.damage is None


def test_a_gap_in_a_track_becomes_silence():
    recording = Recording(file_of("webm", 2, gap=3))
    samples = np.concatenate(list(recording.blocks()))
    assert "3.0 s of it count as silence" in recording.damage
    assert len(samples) == pytest.approx(5 * RATE, abs=400)
    assert not samples[int(1.1 * RATE) : int(3.9 * RATE)].any() and samples[-RATE:].any()


def test_joined_files_may_change_their_rate():
    parts = [encoded(bursts(2, rate=rate), "mp3", "libmp3lame", rate) for rate in (44100, 22050)]
    recording = Recording(b"".join(parts))
    assert sum(map(len, recording.blocks())) == pytest.approx(4 * RATE, rel=0.05)
    assert recording.damage is None


@pytest.mark.parametrize("kind", ["wav", "surround", "mp3", "webm", "ogg"])
def test_a_cut_file_gives_its_good_part_with_a_notice(kind):
    data = file_of(kind, 6)
    recording = Recording(data[: len(data) * 3 // 5], "talk")
    assert 2 < sum(map(len, recording.blocks())) / RATE < 4.5
    assert recording.damage.startswith("talk is cut short")


def test_bad_files_fail_by_name(tmp_path):
    (tmp_path / "real.wav").write_bytes(file_of("wav", 1))
    for data, complaint in (
        (b"", "is empty"),
        (b"Dear diary, " * 100, "is not audio"),
        (np.random.default_rng(0).bytes(50_000), "is not audio|no sound"),
        (file_of("m4a")[:5000], "cut short"),
        (file_of("wav")[:78], "no sound|is not audio"),
        (b"ffconcat version 1.0\nfile real.wav\n", "is not audio"),
        (f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{tmp_path}/real.wav\n".encode(), "is not"),
        (encoded(np.full(100, np.nan), "wav", "pcm_f32le"), "not finite"),
    ):
        (path := tmp_path / "bad.m3u8").write_bytes(data)
        with pytest.raises(RequestError, match=f"bad.m3u8 .*({complaint})"):
            Recording(path).check()
    for given, complaint in (
        (tmp_path / "missing.wav", "missing.wav cannot be read"),
        (tmp_path, "Is a directory"),
        ("https://localhost/a.mp3", "fetches no URL"),
        (None, "must be a path"),
        (np.zeros((2, 100)), "give one channel"),
        (np.zeros(0), "holds no sound"),
        (np.full(100, 20000.0), "scale them"),
    ):
        with pytest.raises(RequestError, match=complaint):
            Recording(given).check()


def test_a_missing_decoder_is_named_with_its_install_command(monkeypatch):
    monkeypatch.setattr(reading, "find_spec", lambda name: None)
    with pytest.raises(UnsupportedError, match=r"pip install 'qiln\[audio\]'"):
        Recording("talk.mp3")
    assert len(read_samples(bursts(1))) == RATE


@pytest.mark.parametrize("options", [{}, {"live": "1"}])
def test_the_limit_is_on_decoded_seconds(options):
    with pytest.raises(TooLong, match=r"limit of 2\.0 s"):
        list(Recording(file_of("webm", **options), most_seconds=2).blocks())


def test_a_long_file_takes_the_memory_of_a_short_one():
    def peak(minutes):
        data = encoded(np.zeros(int(minutes * 60 * RATE)))
        tracemalloc.start()
        try:
            count = sum(len(each) for _, each in cut_at_pauses(Recording(data).blocks(), 30))
            assert count == minutes * 60 * RATE
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(5) < 1.3 * peak(1.5)


@pytest.mark.parametrize(("seconds", "filters"), [(0.01, 80), (3.1234, 80), (29.99, 80), (30, 128)])
def test_features_match_transformers(seconds, filters):
    samples = bursts(seconds) + np.random.default_rng(0).normal(0, 0.01, int(seconds * RATE))
    samples = samples.astype(np.float32)
    expected = WhisperFeatureExtractor(filters)(samples, sampling_rate=RATE).input_features[0]
    assert np.abs(log_mel(samples, filters).T - expected).max() < 1e-4


@pytest.mark.parametrize("noise", [0, 0.03])
def test_windows_end_in_pauses_and_lose_nothing(noise):
    samples, pauses = bursts(70), [23.5, 47.25]
    for middle in pauses:
        samples[int((middle - 0.35) * RATE) : int((middle + 0.35) * RATE)] = 0
    samples += np.random.default_rng(0).normal(0, noise, len(samples)).astype(np.float32)
    cuts = [list(cut_at_pauses(np.array_split(samples, parts), 30)) for parts in (1, 13)]
    for windows in cuts:
        assert [start / RATE for start, _ in windows] == pytest.approx([0, *pauses], abs=0.35)
        assert np.array_equal(np.concatenate([each for _, each in windows]), samples)
    assert [start for start, _ in cuts[0]] == [start for start, _ in cuts[1]]


def test_steady_sounds_are_silence_and_faint_syllables_are_not():
    noise = np.random.default_rng(0).normal(0, 0.05, 30 * RATE).astype(np.float32)
    hum = 0.2 * np.sin(2 * np.pi * 50 * np.arange(len(noise)) / RATE).astype(np.float32)
    assert all(map(is_silent, (0 * noise, noise, noise / 1000, hum + noise / 50, 0 * noise + 0.1)))
    one_syllable = noise.copy()
    one_syllable[RATE : RATE + RATE // 2] += bursts(0.5) / 4
    assert not any(map(is_silent, (bursts(5) / 500, one_syllable, bursts(0.5))))


def test_a_file_that_has_been_read_leaves_no_threads():
    data = encoded(bursts(2), "matroska", "flac", gap=1)  # a gap starts a second resampler
    gc.disable()
    try:
        before = psutil.Process().num_threads()
        for _ in range(10):
            Recording(data).check()
            assert list(Recording(data).blocks())
        assert psutil.Process().num_threads() < before + 10
    finally:
        gc.enable()
