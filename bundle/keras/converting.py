"""Writing a rebuilt model as a `.keras` file, for the command line."""

import tempfile
import zipfile
from pathlib import Path

import keras

from bundle.keras.loading import load_model
from bundle.storage.base import Folder
from bundle.storage.local import LocalFolder
from bundle.storage.paths import PathLike, StorageOptions, resolve
from bundle.storage.staging import Staging
from bundle.tools.conversion import Conversion
from bundle.writing import guards


def convert(
    source: PathLike, destination: PathLike, overwrite: bool, dry_run: bool, options: StorageOptions
) -> Conversion:
    """Rebuild a Keras 2 model, and save it so that Keras 3 opens it."""
    folder, name = resolve(destination, options)
    guards.check_file_name(folder, name, "keras")
    if not overwrite and folder.is_taken(name):
        raise FileExistsError(f"{folder.join(name)!r} exists already. Use --force to replace it")
    model = load_model(source, storage_options=options)
    result = Conversion("keras", {weight.path: weight.path for weight in model.weights})
    result.notes.append("the model is not compiled: its optimizer, loss and metrics stay behind")
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "model.keras")
        model.save(path)
        keras.saving.load_model(path)  # A file that Keras could not open must not be left.
        result.nbytes = path.stat().st_size
        with zipfile.ZipFile(path) as archive:
            if b"tensorbundle>" in archive.read("config.json"):
                note = "it uses Keras 2's hard_sigmoid, so `import bundle.keras` before loading it"
                result.notes.append(note)
        if not dry_run:
            with Staging(folder, name, durable=True, replaces=name) as staging:
                Folder.link(staging.folder, LocalFolder(scratch), path.name, "file", durable=True)
                staging.publish({"file": name})
    return result
