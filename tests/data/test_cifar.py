import functools
import hashlib
import http.server
import io
import subprocess
import sys
import tarfile
import threading

import numpy as np
import pytest

from fgsm_jax import InputError
from fgsm_jax.data import cifar, sources

PIXELS = np.random.default_rng(0).integers(0, 256, (6, 3, 32, 32), np.uint8)
FINE = np.array([0, 99, 5, 7, 1, 2], np.uint8)


def archive_bytes():
    records = np.column_stack([FINE // 5, FINE, PIXELS.reshape(6, -1)])
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as tar:
        for name, rows in (("train.bin", records[:4]), ("test.bin", records[4:])):
            member = tarfile.TarInfo(f"cifar-100-binary/{name}")
            member.size = rows.size
            tar.addfile(member, io.BytesIO(rows.tobytes()))
    return buffer.getvalue()


ARCHIVE = archive_bytes()


@pytest.fixture
def host(tmp_path, monkeypatch):
    """A release served on loopback, the file that is served, and the server."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (tmp_path / "site").mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "site")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        release = cifar.RELEASES["cifar100"]._replace(
            url=f"http://127.0.0.1:{server.server_port}/cifar.tar.gz",
            sha256=hashlib.sha256(ARCHIVE).hexdigest(),
            train_files={"train.bin": 4},
            test_files={"test.bin": 2},
        )
        yield release, tmp_path / "site/cifar.tar.gz", server
        server.shutdown()


@pytest.mark.parametrize("faulty", [b"<html>Sign in</html>", ARCHIVE[:5000]], ids=["page", "half"])
def test_a_faulty_download_is_not_kept(host, tmp_path, faulty):
    release, served, _ = host
    served.write_bytes(faulty)
    with pytest.raises(InputError) as error:
        cifar.load(release, tmp_path / "cache")
    assert release.sha256 in str(error.value)
    assert hashlib.sha256(faulty).hexdigest() in str(error.value)
    assert not list((tmp_path / "cache").iterdir())

    served.write_bytes(ARCHIVE)
    loaded = cifar.load(release, tmp_path / "cache")
    np.testing.assert_array_equal(loaded.train.images, PIXELS[:4].transpose(0, 2, 3, 1))
    np.testing.assert_array_equal(loaded.test.labels, FINE[4:])


def test_offline_the_error_says_what_to_put_where_and_that_works(host, tmp_path):
    release, _, server = host
    server.shutdown()
    server.server_close()
    with pytest.raises(InputError, match=f"put cifar.tar.gz in {tmp_path}"):
        cifar.load(release, tmp_path)
    (tmp_path / "cifar.tar.gz").write_bytes(ARCHIVE)
    for place in (tmp_path, tmp_path / "cifar.tar.gz"):
        np.testing.assert_array_equal(cifar.load(release, place).train.labels, FINE[:4])


def test_a_failed_tls_handshake_is_not_worked_around(host, tmp_path):
    release, served, _ = host
    served.write_bytes(ARCHIVE)
    with pytest.raises(InputError, match="SSL"):
        cifar.load(release._replace(url=release.url.replace("http:", "https:")), tmp_path)


def test_damaged_files_are_named_and_left_alone(tmp_path):
    (tmp_path / "cifar-10-binary.tar.gz").write_bytes(ARCHIVE)
    with pytest.raises(InputError, match=r"cifar-10-binary\.tar\.gz is damaged"):
        sources.load("cifar10", str(tmp_path))
    assert (tmp_path / "cifar-10-binary.tar.gz").read_bytes() == ARCHIVE
    (tmp_path / "data_batch_1.bin").write_bytes(bytes(3073))
    with pytest.raises(InputError, match=r"data_batch_1\.bin is missing or damaged"):
        sources.load("cifar10", str(tmp_path))


def test_real_cifar_loads_without_torch_or_tensorflow(real_data):
    script = f"""
import sys, fgsm_jax
data = fgsm_jax.load_data(fgsm_jax.override(fgsm_jax.compose(), {{"data.dir": "{real_data}"}}))
print(data.train.images.shape, data.test.labels[:5], {{"torch", "tensorflow"}} & sys.modules.keys())
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.strip() == "(50000, 32, 32, 3) [3 8 8 0 6] set()"
