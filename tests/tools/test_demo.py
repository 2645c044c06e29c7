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
from staged.errors import ArgumentError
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
    assert str(tmp_path) in run_python("import staged; print(staged.__file__)", cwd=tmp_path).stdout
    assert len(list(tmp_path.rglob("*.ll"))) == len(list((ROOT / "staged").rglob("*.ll")))
    done = run_python("-m", "staged", "demo", cwd=tmp_path, **({} if targets[1:] else NO_DRIVER))
    found = rows(done.stdout)
    assert [row[:2] for row in found] == [
        (target, precision) for target in targets for precision in ("float32", "float16")
    ], done.stdout + done.stderr
    assert all(float(error) < 5e-3 and label == "Egyptian cat" for _, _, error, label in found)
    assert "SEEDED" not in done.stdout


@pytest.mark.long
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


def pixels_of(tmp_path, array, name="image.png", mode=None, **options):
    image = Image.fromarray(array)
    (image.convert(mode) if mode else image).save(tmp_path / name, **options)
    return read_image(tmp_path / name)


SQUARE = np.pad(np.full((32, 32), 255, np.uint8), 16)
RAMP = np.tile(np.arange(256, dtype=np.uint8), (64, 1))


@pytest.mark.parametrize(("ink", "paper"), [(0, 255), (255, 0), (230, 0)])
def test_what_is_transparent_gets_a_background_that_contrasts(tmp_path, ink, paper):
    wanted = pixels_of(tmp_path, np.uint8(np.where(SQUARE, ink, paper)))
    grey, keyed = np.full_like(SQUARE, ink), np.uint8(np.where(SQUARE, ink, ink ^ 1))
    for found in (
        pixels_of(tmp_path, np.dstack([grey, grey, grey, SQUARE])),
        pixels_of(tmp_path, np.dstack([grey, SQUARE])),
        pixels_of(tmp_path, keyed, transparency=ink ^ 1),
        pixels_of(tmp_path, keyed, mode="P", transparency=ink ^ 1),
        pixels_of(tmp_path, keyed, mode="RGB", transparency=(ink ^ 1,) * 3),
        pixels_of(tmp_path, keyed * np.uint16(257), transparency=(ink ^ 1) * 257),
    ):
        np.testing.assert_array_equal(found, wanted)


def test_a_logo_in_black_and_white_keeps_both(tmp_path):
    ink = np.tile(np.uint8([0, 255]).repeat(32), (64, 1))
    wanted = pixels_of(tmp_path, np.uint8(np.where(SQUARE, ink, 128)))
    np.testing.assert_array_equal(pixels_of(tmp_path, np.dstack([ink, SQUARE])), wanted)


@pytest.mark.parametrize(
    ("dtype", "white"),
    [
        *(("float32", white) for white in (1e-30, 1, 1.02, 255, 1e30)),
        *(("uint16", white) for white in (255, 4095, 65535)),
        *(("int32", white) for white in (255, 65535, 2**31 - 1)),
    ],
)
def test_floats_and_wide_integers_are_scaled(tmp_path, dtype, white):
    found = pixels_of(tmp_path, (RAMP * float(white) / 255).astype(dtype), "image.tiff")
    np.testing.assert_allclose(found, pixels_of(tmp_path, RAMP), rtol=0, atol=1 / 255 / 0.22)


@pytest.mark.parametrize(
    ("array", "words"),
    [
        *((np.float32([[0.5, x]]), "negative, infinite or NaN") for x in (-1, np.inf, np.nan)),
        (np.zeros((8, 8, 4), np.uint8), "wholly transparent"),
    ],
)
def test_an_image_with_no_sure_meaning(tmp_path, array, words):
    with pytest.raises(ArgumentError, match=words):
        pixels_of(tmp_path, array, "image.tiff")


def test_a_png_that_is_damaged_past_its_header(tmp_path, refusal):
    noise = np.random.default_rng(0).integers(256, size=(256, 256, 3), dtype=np.uint8)
    Image.fromarray(noise).save(path := tmp_path / "noise.png")
    path.write_bytes(bytes(4).join(path.read_bytes().rsplit(b"IDAT", 1)))
    assert "cannot read the image" in refusal(["demo", str(path)])[1]


def test_a_damaged_tiff_gets_only_our_line(tmp_path, capfd):
    Image.fromarray(RAMP).save(path := tmp_path / "ramp.tiff", compression="tiff_lzw")
    whole = path.read_bytes()
    path.write_bytes(whole[:20] + b"\xff" * 20 + whole[40:])
    assert main(["demo", str(path)]) == 1
    (line,) = capfd.readouterr().err.splitlines()
    assert line.startswith("error: cannot read the image")


def test_only_the_centre_of_a_strip_is_resized(tmp_path):
    strip = np.pad(RAMP[:1, 120:128], [(0, 0), (10**6, 10**6)])
    np.testing.assert_array_equal(
        pixels_of(tmp_path, strip), pixels_of(tmp_path, RAMP[:1, 120:128])
    )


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
