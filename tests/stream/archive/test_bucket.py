"""An archive on S3, as SeaweedFS serves it on loopback."""

import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest
import zstandard

from stepseal import ConfigurationError, Ledger
from stepseal.stream.archive.objects import open_objects
from tests.brokers import HOST, closed_address, free_port
from tests.retention.test_erasure import SECRET, contents, everywhere, three
from tests.stream.archive.test_archive import archive
from tests.waiting import until

pytestmark = pytest.mark.outside


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    if not shutil.which("weed"):
        pytest.skip("install SeaweedFS, which conda-forge has")
    folder = tmp_path_factory.mktemp("seaweed")
    identity = {"name": "test", "credentials": [{"accessKey": "test", "secretKey": "secret"}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = {
        f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    options = ports | {
        "dir": folder,
        "ip": HOST,
        "ip.bind": HOST,
        "s3.config": folder / "s3.json",
        "s3.port.iceberg": 0,
    }
    options |= {"master.telemetry": "false", "master.volumeSizeLimitMB": 64, "volume.max": 50, "volume.minFreeSpace": 0}
    with (folder / "weed.log").open("wb") as log:
        command = ["weed", "server", "-s3", *(f"-{name}={value}" for name, value in options.items())]
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)

    def has_bucket():
        assert process.poll() is None, (folder / "weed.log").read_text()[-2000:]
        with suppress(httpx.TransportError), httpx.Client(trust_env=False) as client:
            client.get(f"http://{HOST}:{ports['s3.port']}")
            return client.post(f"http://{HOST}:{ports['filer.port']}/buckets/ledgers/").is_success

    try:
        until(has_bucket, "SeaweedFS")
        yield f"http://{HOST}:{ports['s3.port']}"
    finally:
        process.kill()
        process.wait()


@pytest.fixture
def bucket(endpoint, folder, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with closed_address() as nowhere:
        settings = {"ENDPOINT_URL": endpoint, "ALLOW_HTTP": "true", "REGION": "us-east-1"}
        settings |= {"ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "secret"}
        for name, value in (
            settings | {"EC2_METADATA_DISABLED": "true", "METADATA_ENDPOINT": f"http://{nowhere}"}
        ).items():
            monkeypatch.setenv(f"AWS_{name}", value)
        yield f"s3://ledgers/of/{folder.parent.name}"


def test_of_many_that_replace_an_object_one_does(bucket):
    objects, tag = open_objects(bucket, 30), None
    for generation in range(3):
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(objects.swap, ["index"] * 4, [b"%d-%d" % (generation, n) for n in range(4)], [tag] * 4))
        won = objects.get("index")
        objects.swap("index", b"late", tag)
        assert objects.get("index") == won and won[0].startswith(b"%d-" % generation)
        tag = won[1]


def test_a_ledger_is_archived_trimmed_erased_verified_and_restored(site, ledger, bucket, cli, tmp_path):
    def holding():
        objects = open_objects(bucket, 30)
        names = ["index.zst", *objects.names("headers"), *objects.names("bodies")]
        return [name for name in names if SECRET.encode() in zstandard.decompress(objects.get(name)[0])]

    ids = [three(ledger, each) for each in everywhere(ledger)]
    kept, key = ledger.checkpoint(), ledger.key()
    archive(site, bucket)
    assert len(holding()) == len(ids)
    ledger.erase(ids, reason="leak")
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: archive(site, bucket, trim=site.is_kafka), range(2)))
    assert ledger.erasures()[0]["status"] == "done" and holding() == []

    session = everywhere(ledger)[0]
    assert contents(site.open(projection=tmp_path / "fresh"), session) == ["before", "erased", "after"]
    with Ledger.open(bucket) as alone:
        assert alone.verify(key=key, checkpoint=kept).ok and alone.verify().erased == len(ids)
    if not site.is_kafka:
        assert cli("restore", bucket, at=tmp_path / "new").code == 0
        with Ledger.open(tmp_path / "new") as restored:
            assert restored.verify(key=key, checkpoint=kept).ok


def test_a_wrong_secret_prefix_or_endpoint_is_named(embedded, bucket, cli, monkeypatch):
    assert "there is no archive in" in cli("verify", at=bucket).err
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(ConfigurationError, match="can't use the archive in s3://ledgers"):
        Ledger.open(bucket)
    with closed_address() as nowhere:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://{nowhere}")
        monkeypatch.setenv("STEPSEAL_ARCHIVE", bucket)
        assert cli("archive", "--once", at=embedded._service.backend.folder).code == 3
