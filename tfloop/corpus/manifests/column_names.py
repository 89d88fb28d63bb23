"""The names by which the columns of paths and labels are known without a flag."""

from tfloop.corpus.settings import ManifestSettings

# Other names to look for if a table has no column called "path", or none called "label".
SYNONYMS = {
    "path": ("file", "filename", "filepath", "fname", "audiopath", "audiofile", "audiofilepath"),
    "label": ("labels", "class", "classname", "category", "tags"),
}


def of_paths(settings: ManifestSettings) -> list[str]:
    """Returns the names that a column of paths may have."""
    return [settings.path_column or "path", *SYNONYMS["path"]]


def of_header(settings: ManifestSettings) -> list[str]:
    """Returns the column names whose presence suggests that a line of a file is its header."""
    label_names = settings.label_column or ("label",)
    return [*of_paths(settings), *label_names, *SYNONYMS["label"], "split"]
