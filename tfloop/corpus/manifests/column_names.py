"""The names by which the columns of paths and labels are known without a flag."""

from tfloop.corpus.settings import ManifestSettings

# For each role, the names that serve if no column has the role's own name.
SYNONYMS = {
    "path": ("file", "filename", "filepath", "fname", "audiopath", "audiofile", "audiofilepath"),
    "label": ("labels", "class", "classname", "category", "tags"),
}


def of_paths(settings: ManifestSettings) -> list[str]:
    """Returns the names that a column of paths may have."""
    return [settings.path_column or "path", *SYNONYMS["path"]]


def of_header(settings: ManifestSettings) -> list[str]:
    """Returns the names by which a header is told from the other lines of a file."""
    label_names = settings.label_column or ("label",)
    return [*of_paths(settings), *label_names, *SYNONYMS["label"], "split"]
