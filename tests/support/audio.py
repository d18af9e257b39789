"""Sounds, and files of them."""

import io

import av
import numpy as np

RATE = 16_000


def bursts(seconds, seed=0, rate=RATE):
    """Tones that come and go like syllables, so that they do not count as silence."""
    rng, time = np.random.default_rng(seed), np.arange(int(seconds * rate)) / rate
    pitches = rng.uniform(200, 1500, int(seconds * 2) + 1)[(time * 2).astype(int)]
    return (0.4 * np.sin(2 * np.pi * pitches * time) * np.sin(2 * np.pi * time) ** 4).astype("f4")


def encoded(samples, container="wav", codec="pcm_s16le", rate=RATE, gap=0, **options):
    """`samples` are [count] or [channels, count], at that rate. `gap` is seconds in the middle."""
    samples, file = np.atleast_2d(samples).astype(np.float32), io.BytesIO()
    layout = {1: "mono", 2: "stereo", 6: "5.1"}[len(samples)]
    with av.open(file, "w", format=container, options=options) as output:
        stream = output.add_stream(codec, rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.ascontiguousarray(samples), "fltp", layout)
        frame.sample_rate, frame.pts = rate, 0
        packets = stream.encode(frame) + stream.encode(None)
        for packet in packets[len(packets) // 2 :] if gap else ():
            packet.pts = packet.dts = packet.pts + round(gap / packet.time_base)
        output.mux(packets)
    return file.getvalue()
