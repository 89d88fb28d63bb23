"""Writes synthetic recordings, a folder per class, for `make demo`.

python examples/synthesize_recordings.py FOLDER
"""

import sys
import wave
from pathlib import Path

import numpy as np

RATE, CLIPS = 8000, 60

# Each maps the time, from 0 to 1, to the pitch, as a multiple of the clip's own.
CONTOURS = {
    "steady": lambda t: np.ones_like(t),
    "rising": lambda t: 0.7 + 0.8 * t,
    "falling": lambda t: 1.5 - 0.8 * t,
    "siren": lambda t: 1 + 0.25 * np.sin(8 * np.pi * t),
}


def main(folder):
    random = np.random.default_rng(0)
    for name, contour in CONTOURS.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        for number in range(CLIPS):
            time = np.linspace(0, 1, int(RATE * random.uniform(0.3, 0.5)))
            phase = 2 * np.pi * np.cumsum(random.uniform(400, 1200) * contour(time)) / RATE
            sound = (np.sin(phase) + 0.4 * np.sin(2 * phase)) * np.sin(np.pi * time) ** 0.5
            sound = random.uniform(0.1, 0.4) * sound + random.normal(0, 0.05, len(time))
            with wave.open(str(folder / name / f"{number:02}.wav"), "wb") as file:
                file.setparams((1, 2, RATE, 0, "NONE", ""))
                file.writeframes((32767 * sound.clip(-1, 1)).astype("<i2").tobytes())
    print(f"Wrote {CLIPS * len(CONTOURS)} synthetic recordings to {folder}.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
