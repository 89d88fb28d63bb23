"""The help of the flags that training has in common with other commands."""

FILES = "TFRecord files, folders or globs, as paths or URLs."
FALSE_ALARMS = (
    "Tune a detector for the most events found within this many false alarms, of all classes "
    "together. By default it is tuned for event F1."
)
CPU_REPLICAS = "Run on this many logical CPU devices instead of the GPUs."
