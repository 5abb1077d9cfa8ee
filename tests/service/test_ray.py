"""Two CPU workers on a local Ray, and one on a GPU."""

import re
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from serving import command, data_of, page_form, until
from tiny import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="finds workers by their process titles")
DEMO = ["--model", "demo", "--device", "cpu"]


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.fixture(autouse=True)
def normal_priority(monkeypatch):
    """Ray lowers its workers' priority, so the tests that run beside these would starve them."""
    monkeypatch.setenv("RAY_worker_niceness", "0")


def generate(*flags):
    return subprocess.Popen(
        [sys.executable, "-m", "zimage", "generate", *DEMO, *map(str, flags)],
        cwd=ROOT,
        stdout=subprocess.PIPE,
        text=True,
    )


def titled(process, title):
    found = []
    for child in psutil.Process(process.pid).children(recursive=True):
        try:
            found += [child] * (title in " ".join(child.cmdline()))
        except psutil.Error:
            continue
    return found


def test_every_picture_arrives_once_though_a_worker_is_killed(tmp_path):
    (tmp_path / "a.txt").write_text("".join(f"a red circle {index}\n" for index in range(60)))
    flags = ["--prompts", tmp_path / "a.txt", "--seed", 5, "-W", 64, "-H", 64, "-o"]
    process = generate(*flags, tmp_path / "ray", "--workers", 2)
    until(lambda: len(list(tmp_path.glob("ray/*.png"))) >= 5 or process.poll() is not None)
    listening = {c.laddr.ip for child in titled(process, "") for c in child.net_connections() if c.status == "LISTEN"}
    until(lambda: titled(process, "ray::BatchActor"))[0].kill()
    assert len(list(tmp_path.glob("ray/*.png"))) < 50
    printed = process.communicate(timeout=240)[0].split()
    assert (process.returncode, len(printed), len(set(printed))) == (0, 60, 60)
    assert listening <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    generate(*flags, tmp_path / "alone").communicate()
    ours, alone = ({path.name: path.read_bytes() for path in (tmp_path / name).iterdir()} for name in ("ray", "alone"))
    assert ours == alone


def test_replicas_serve_the_same_pictures(tmp_path):
    generate("-p", "a confidential circle", "--seed", 0, "--batch-count", 4, "-o", tmp_path).communicate()
    flags = ["--model", "demo", "--replicas", 2, "--gallery", tmp_path / "gallery"]
    with command(tmp_path / "log", *flags) as server, ThreadPoolExecutor(4) as pool:

        def draw(seed):
            return data_of(server.images.generate(prompt="a confidential circle", extra_body={"seed": seed}).data[0])

        expected = [Path(tmp_path, f"zimage-{seed}.png").read_bytes() for seed in range(4)]
        assert list(pool.map(draw, range(4))) == expected
        assert len(list(server.images.generate(prompt="a", stream=True, partial_images=2))) == 3
        assert (
            server.http.post("/v1/images/generations", json={"prompt": "x " * 2000}).json()["error"]["param"]
            == "prompt"
        )
        token = {"headers": {"X-Gallery-Token": re.search(r"#token=(\w+)", (tmp_path / "log").read_text())[1]}}
        queued = [page_form(prompt=prompt, seed=0) | token for prompt in ("x " * 2000, "a confidential circle")]
        assert [server.http.post("/gallery/queue", **form).status_code for form in queued] == [400, 202]
        until(lambda: [path.read_bytes() for path in tmp_path.glob("gallery/*.png")] == expected[:1])
        first, _ = titled(server.process, "ray::ServeReplica")
        first.kill()
        first.wait(30)
        server.images = server.client.with_options(max_retries=2).images
        assert list(pool.map(draw, range(4))) == expected
    assert server.process.returncode == 0
    assert "confidential" not in (tmp_path / "log").read_text()


@pytest.mark.gpu
def test_a_worker_and_a_replica_draw_on_their_gpu(tmp_path):
    def pictures(name, *flags):
        batch = ["--prompts", tmp_path / "a.txt", "--seed", 0, "-o", tmp_path / name]
        process = generate(*batch, *flags)
        process.communicate(timeout=240)
        assert process.returncode == 0
        return [path.read_bytes() for path in sorted((tmp_path / name).glob("*.png"))]

    (tmp_path / "a.txt").write_text("a red circle\na blue square\n")
    expected = pictures("alone", "--device", "cuda")
    assert len(expected) == 2
    assert pictures("ray", "--device", "cuda", "--workers", 1) == expected
    with command(tmp_path / "log", "--model", "demo", "--device", "cuda", "--replicas", 1) as server:
        assert data_of(server.images.generate(prompt="a red circle", extra_body={"seed": 0}).data[0]) == expected[0]
        assert titled(server.process, "ray::ServeReplica")


def test_ray_is_imported_only_for_its_flags():
    program = (
        "import sys, zimage.batch.drawing, zimage.serve.app, zimage.service.worker; assert 'ray' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)


def test_flags_that_make_no_sense(zimage):
    assert "--prompts" in zimage("generate", "-p", "a", "--workers", 2).err
    assert "only with --replicas" in zimage("serve", "--ray-address", "auto").err


def test_an_address_where_nothing_listens_is_an_error(zimage):
    Path("prompts.txt").write_text("a red circle")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        flags = ["--workers", 2, "--ray-address", f"127.0.0.1:{deaf.getsockname()[1]}"]
        result = zimage("generate", "--model", "demo", "--prompts", "prompts.txt", "-o", "out", *flags)
    assert result.code == 2
    assert "no Ray answers at 127.0.0.1" in result.err
