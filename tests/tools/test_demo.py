"""The command line, run as a user runs it: from a wheel, outside the checkout."""

import re
import subprocess
import sys
import venv
import zipfile

import numpy as np
import pytest
from PIL import Image

from staged.cli.images import BUNDLED_PHOTO, read_image
from staged.cli.main import main
from tests.harness import ROOT, run_python

NO_DRIVER = {"VK_ICD_FILENAMES": "/none", "VK_DRIVER_FILES": "/none"}


def rows(output):
    return re.findall(r"^(cpu|vulkan) +(float\d+) +\d+ .* ms +(\S+)  (.*)$", output, re.MULTILINE)


@pytest.mark.parametrize(
    "targets", [["cpu"], pytest.param(["cpu", "vulkan"], marks=pytest.mark.long)], ids="+".join
)
def test_the_demo_runs_from_a_wheel(tmp_path, targets):
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path)
    assert str(tmp_path) in run_python("import staged; print(staged)", cwd=tmp_path).stdout
    assert len(list(tmp_path.rglob("*.ll"))) == len(list((ROOT / "staged").rglob("*.ll")))
    done = run_python("-m", "staged", "demo", cwd=tmp_path, **({} if targets[1:] else NO_DRIVER))
    found = rows(done.stdout)
    assert [row[:2] for row in found] == [
        (target, precision) for target in targets for precision in ("float32", "float16")
    ], done.stdout + done.stderr
    assert all(float(error) < 5e-3 and label == "Egyptian cat" for _, _, error, label in found)
    assert "SEEDED" not in done.stdout


def test_without_network_or_driver_it_says_so_and_runs(tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    done = run_python("-m", "staged", "demo", BUNDLED_PHOTO, **offline, **NO_DRIVER)
    assert done.returncode == 0, done.stderr
    assert "No network" in done.stdout and "SEEDED" in done.stdout
    assert [(row[0], row[3][:6]) for row in rows(done.stdout)] == [("cpu", "class ")] * 2
    assert "mesa-vulkan-drivers" in done.stdout


@pytest.mark.parametrize(
    "content", [None, b"", b"not a photo", BUNDLED_PHOTO.read_bytes()[:2000]], ids=range(4)
)
def test_an_unreadable_photo(tmp_path, capsys, content):
    path = tmp_path / "photo.jpg"
    if content is not None:
        path.write_bytes(content)
    assert main(["demo", str(path)]) == 1
    assert capsys.readouterr().err.startswith(f"error: cannot read the image {path}")


@pytest.mark.long
def test_without_the_models_extra_it_says_so_and_runs():
    program = """
        import sys
        from staged.cli.main import main
        sys.modules.update(dict.fromkeys(["PIL.Image", "huggingface_hub", "safetensors"]))
        sys.exit(main(["demo"]))
    """
    done = run_python(program, **NO_DRIVER)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("SEEDED") == 2 and "[models]" in done.stdout
    assert len(rows(done.stdout)) == 2


def test_photos_as_cameras_and_editors_save_them(tmp_path):
    photo, path = Image.open(BUNDLED_PHOTO), tmp_path / "photo.png"
    sideways = Image.Exif()
    sideways[0x0112] = 6
    photo.transpose(Image.Transpose.ROTATE_90).save(path, exif=sideways)
    np.testing.assert_array_equal(read_image(path), read_image(BUNDLED_PHOTO))
    photo.convert("RGBA").save(path)
    np.testing.assert_array_equal(read_image(path), read_image(BUNDLED_PHOTO))
    photo.convert("L").save(path)
    grey = read_image(path)
    Image.fromarray(np.asarray(photo.convert("L")).astype(np.uint16) * 257).save(path)
    np.testing.assert_array_equal(read_image(path), grey)


@pytest.mark.long
def test_the_demo_runs_after_installing_from_git(tmp_path):
    venv.create(tmp_path, with_pip=True)
    python = tmp_path / "bin/python"
    subprocess.run(
        [python, "-m", "pip", "install", f"staged[models] @ git+file://localhost{ROOT}"], check=True
    )
    command = [python, "-I", "-m", "staged", "demo"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert [row[3] for row in rows(done.stdout)] == ["Egyptian cat"] * 4
