import glob


def num_files(directory):
    """The stored objects under it. `Path.rglob` would raise as a store deletes an empty folder."""
    return len(glob.glob("**/*.kv", root_dir=directory, recursive=True))
