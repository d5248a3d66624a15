"""The netCDF file around a fit: ArviZ's groups, one group of our own, and checksums."""

import hashlib
import io
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from postbayes._errors import DataError
from postbayes._results.storage import files, plain

FORMAT = 2
_HDF5 = b"\x89HDF\r\n\x1a\n"
_SEAL = b"postbayes sha256"


def write(
    target: Path, groups: Mapping[str, xr.Dataset], attrs: dict[str, Any], record: dict[str, Any]
) -> None:
    """Store the groups, among them `posterior`, and a record of anything else that `plain` can hold."""
    writer, posterior = plain.Writer(), groups["posterior"]
    variables = {array.attrs["name"]: name for name, array in posterior.data_vars.items()}
    text = json.dumps(writer(record | {"variables": variables}), allow_nan=False)
    checksum = _checksum(text, [*writer.arrays, *(posterior[name].to_numpy() for name in variables.values())])
    ours = xr.Dataset(
        {f"array{position}": (f"length{position}", array) for position, array in enumerate(writer.arrays)},
        attrs={"record": text, "sha256": checksum},
    )
    root = xr.Dataset(attrs={**attrs, "postbayes_format": FORMAT})
    buffer = io.BytesIO()
    xr.DataTree.from_dict({"/": root, **groups, "postbayes": ours}).to_netcdf(buffer, engine="h5netcdf")  # pyright: ignore
    content = buffer.getbuffer()
    files.replace(target, [content, _SEAL, hashlib.sha256(content).digest()])


def read(path: Any) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The draws by the user's names, and the record."""
    import h5netcdf

    content = _sealed_content(path)
    try:
        with h5netcdf.File(io.BytesIO(content), "r") as file:
            version = file.attrs.get("postbayes_format")
            contents = _contents(file) if version in range(1, FORMAT + 1) else None
    except Exception as error:  # HDF5 and JSON report damage under many types.
        raise damaged(path) from error
    if contents is not None:
        return contents
    if version is None:
        raise DataError(
            f'"{path}" is a netCDF or HDF5 file, but not a fit that Posterior.save wrote. '
            "If it is ArviZ's, open it with arviz.from_netcdf."
        )
    raise DataError(
        f'"{path}" is a saved fit of format {version}, and this release reads formats up to {FORMAT}. '
        "Upgrade postbayes."
    )


def damaged(path: Any) -> DataError:
    """The error for a file that is not as it was written."""
    return DataError(
        f'"{path}" is damaged: it was cut short or changed after it was saved. '
        "Copy it again, or repeat the fit."
    )


def _sealed_content(path: Any) -> bytes:
    """The file's bytes. Their checksum is tested first, since HDF5 itself can hang on a damaged file."""
    try:
        with files.checked_path(path).open("rb") as file:
            if (start := file.read(len(_HDF5))) != _HDF5:
                if _HDF5.startswith(start):
                    raise damaged(path)
                raise DataError(f'"{path}" is not a saved fit. load opens files that Posterior.save wrote.')
            content = start + file.read()
    except OSError as error:
        raise DataError(f'Cannot open "{path}": {error.strerror or error}.') from error
    end = len(content) - len(_SEAL) - 32
    # Tools that copy or add to a netCDF file drop the seal. The inner checksum covers those files.
    if content[end:-32] == _SEAL and hashlib.sha256(memoryview(content)[:end]).digest() != content[-32:]:
        raise damaged(path)
    return content


def _contents(file: Any) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    ours, posterior = file["postbayes"], file["posterior"]
    text = ours.attrs["record"]
    arrays = [ours[f"array{position}"][...] for position in range(len(ours.variables))]
    record = plain.read(json.loads(text), arrays)
    draws = {}
    for name, variable in record.pop("variables").items():
        array = posterior[variable][...]
        array = array.astype(bool) if posterior[variable].attrs.get("dtype") == "bool" else array
        draws[name] = array.reshape(array.shape[0] * array.shape[1], *array.shape[2:])
    if _checksum(text, [*arrays, *draws.values()]) != ours.attrs["sha256"]:
        raise ValueError("the checksum does not match")
    return draws, record


def _checksum(text: str, arrays: Iterable[np.ndarray]) -> str:
    digest = hashlib.sha256(text.encode())
    for array in arrays:
        digest.update(array.astype(array.dtype.newbyteorder("<"), copy=False).tobytes())
    return digest.hexdigest()
