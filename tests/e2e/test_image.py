"""The image, as buildah makes and runs it, and the Compose file."""

import json
import re
import shutil
from pathlib import Path

from engine import Engine
from harness import BINARY, ROOT, Kvatlas, call, eventually, run

# What distroless/cc has.
LIBRARIES = {
    "libc.so.6",
    "libm.so.6",
    "libgcc_s.so.1",
    "libstdc++.so.6",
    "ld-linux-x86-64.so.2",
    "ld-linux-aarch64.so.1",
}


def test_the_demo_runs_in_the_image(scene, tmp_path_factory):
    """No registry is asked. The base has this machine's C library, and the binary under test stands for the first stage."""
    base, stage = scene.folder / "base", scene.folder / "stage/source/target/release"
    for library in map(Path, re.findall(r"/\S+", run("ldd", BINARY))):
        assert library.name in LIBRARIES
        (base / library.parent.relative_to("/")).mkdir(parents=True, exist_ok=True)
        shutil.copy(library, base / library.relative_to("/"))
    stage.mkdir(parents=True)
    run("strip", "-o", stage / "kvatlas", BINARY)
    storage = tmp_path_factory.mktemp("storage")
    scene.callback(shutil.rmtree, storage, ignore_errors=True)
    policy = scene.write("policy.json", json.dumps({"default": [{"type": "insecureAcceptAnything"}]}))
    helpers = f"CONTAINERS_HELPER_BINARY_DIR={Path(shutil.which('buildah')).parents[1]}/lib/podman"
    buildah = ["env", helpers, "buildah", f"--root={storage}/root", f"--runroot={storage}/run", "--storage-driver=vfs"]
    build = [*buildah, "build", "--isolation=chroot", "--pull=never", f"--signature-policy={policy}"]
    run(*build, "--tag=localhost/base", "--file", scene.write("Base", "FROM scratch\nCOPY . /\n"), base)
    ignored = f"--ignorefile={ROOT}/deploy/Dockerfile.dockerignore"
    sources = "--build-arg=BASE=localhost/base", f"--build-context=build={scene.folder}/stage"
    run(*build, *sources, ignored, "--tag=localhost/kvatlas", f"--file={ROOT}/deploy/Dockerfile", ROOT)

    config = json.loads(run(*buildah, "inspect", "localhost/kvatlas"))["OCIv1"]["config"]
    assert config["User"] == "65532:65532"
    # Its defaults may be above what this process is allowed.
    limits = "--ulimit=nofile=1024:1024", "--ulimit=nproc=4096:4096"
    container = run(
        *buildah, "from", *limits, "--pull=never", f"--signature-policy={policy}", "localhost/kvatlas"
    ).strip()
    assert "1600 of 1600" in run(
        *buildah, "run", "--isolation=chroot", container, *config["Entrypoint"], "demo", "--once"
    )


def test_the_compose_file_gives_each_engine_a_gpu_and_kvatlas_takes_its_settings(scene):
    given = scene.write("variables", "MODEL=m\nKVATLAS_TOKEN=secret\n")
    compose = "docker-compose", f"--file={ROOT}/deploy/compose.yaml", f"--env-file={given}"
    services = json.loads(run(*compose, "config", "--format=json"))["services"]
    variables = {key: value for key, value in services.pop("kvatlas")["environment"].items() if key != "HF_TOKEN"}
    gpus = [it["deploy"]["resources"]["reservations"]["devices"][0]["device_ids"] for it in services.values()]
    assert gpus == [["0"], ["1"]]

    for name in services:
        variables["KVATLAS_WORKER"] = variables["KVATLAS_WORKER"].replace(f"http://{name}:8000", Engine(scene).url)
    assert all(it.startswith("http://127.0.0.1:") for it in variables["KVATLAS_WORKER"].split(","))
    service = Kvatlas(scene, "--proxy-listen=127.0.0.1:0", token="secret", env=variables)
    eventually(lambda: list(service.column("health").values()), ["healthy"] * 2)
    url = f"http://{service.logged('proxying')['address']}/v1/completions"
    assert call("POST", url, {"model": "m", "prompt": [1]}).status == 200
