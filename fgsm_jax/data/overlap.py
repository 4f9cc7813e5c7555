"""Finds the images that two sets have in common."""

import numpy as np

from fgsm_jax import arrays

_CHUNK_ROWS = 4096


def find_duplicates(images: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Returns which `images` are in `reference`, as 8-bit pixels. Blank images never count."""
    hashes, reference_hashes = _hash_middle_rows(images), _hash_middle_rows(reference)
    candidates = np.flatnonzero(np.isin(reference_hashes, hashes))
    known = {hash(_quantize(reference[index]).tobytes()) for index in candidates}
    is_duplicate = np.isin(hashes, reference_hashes)
    for index in np.flatnonzero(is_duplicate):
        pixels = _quantize(images[index])
        is_duplicate[index] = hash(pixels.tobytes()) in known and (pixels != pixels[0, 0]).any()
    return is_duplicate


def _hash_middle_rows(images: np.ndarray) -> np.ndarray:
    """A 64-bit hash of four rows of each image, which is quick also for millions on disk."""
    middle = images[:, max(images.shape[1] // 2 - 2, 0) :][:, :4]
    factors = np.random.RandomState(0).randint(2**62, size=middle[0].size, dtype=np.uint64)
    chunks = (middle[first : first + _CHUNK_ROWS] for first in range(0, len(images), _CHUNK_ROWS))
    return np.concatenate([_quantize(chunk).reshape(len(chunk), -1) @ factors for chunk in chunks])


def _quantize(images: np.ndarray) -> np.ndarray:
    return (255 * arrays.unit_floats(images)).round().astype(np.uint8)
