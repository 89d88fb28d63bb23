"""Turns recordings and their labels into TFRecords, and a flagfile that trains on them.

From a folder with one subfolder per class:

  python -m tfloop.prepare --audio_dir=sounds --output_dir=data
  python -m tfloop.train --flagfile=data/data.cfg --model_dir=runs/first

From a manifest, a CSV file in which only the columns path and label are required:

  path,label,split,group,start,end
  night/01.flac,owl;wind,train,north,12.5,15
  night/02.flac,frog,test,south,1:02,1:04.5

  python -m tfloop.prepare --manifest=labels.csv --output_dir=data

It reads WAV, FLAC, MP3, M4A, videos and most other formats at any rate, and needs the 'audio'
extra. If the input has no validation split, one is set aside from the training clips, by class and
in whole groups.
"""

from tfloop.cli import main
from tfloop.corpus.settings import PrepareSettings

__all__: list[str] = []

if __name__ == "__main__":
    main.run(__doc__, PrepareSettings, "prepare")
