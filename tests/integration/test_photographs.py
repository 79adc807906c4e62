"""Scanning a directory of overlay images, and sampling banks from it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pillow_heif
import pytest
from PIL import ExifTags, Image

from simgrl_jax.data import image_files, photographs, scanning
from simgrl_jax.data.photographs import find_photographs
from simgrl_jax.errors import Refusal, Stop
from simgrl_jax.training.overlay_bank import OverlaySource


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv("SIMGRL_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("SIMGRL_DATA_DIR", str(tmp_path / "data"))
    (tmp_path / "photos").mkdir()
    return tmp_path / "photos"


@pytest.fixture
def quick_scan(monkeypatch):
    """Makes every directory exceed the limit of a thorough scan."""
    monkeypatch.setattr(scanning, "MAX_THOROUGH_FILES", 0)


@pytest.fixture(params=["thorough", "quick"])
def each_scan_type(request):
    if request.param == "quick":
        request.getfixturevalue("quick_scan")


@pytest.fixture
def decoded_images(monkeypatch):
    """The name and resulting size of each image decoded."""
    calls = []

    def record_decode(path, min_size, formats):
        image = image_files.decode_image(path, min_size, formats)
        calls.append((path.name, image.size))
        return image

    for module in (photographs, scanning):
        monkeypatch.setattr(module, "decode_image", record_decode)
    return calls


def write_solid_image(path, level=100, size=(12, 9)):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", size, (level,) * 3).save(path)


def write_gradient_image(path, width=256, height=256):
    """Saves an image whose red is its column, and whose green is its row."""
    rows, columns = np.indices((height, width)).astype(np.uint8)
    Image.fromarray(np.dstack([columns, rows, np.zeros_like(rows)])).save(path)


def write_truncated_jpeg(path):
    """Saves a JPEG with a valid header and a truncated body."""
    write_gradient_image(path)
    os.truncate(path, path.stat().st_size * 2 // 3)


def scan_directory(directory):
    return find_photographs(str(directory))


def make_palette_image():
    image = Image.new("P", (9, 9), 1)
    image.putpalette([0, 0, 0, 200, 40, 90])
    return image


IMAGE_CASES = {
    "gray.jpg": (Image.new("L", (9, 9), 70), {}, (70, 70, 70)),
    "bilevel.png": (Image.new("1", (9, 9), 1), {}, (255, 255, 255)),
    "palette.gif": (make_palette_image(), {}, (200, 40, 90)),
    "transparent_palette.png": (make_palette_image(), {"transparency": 1}, (128, 128, 128)),
    "cmyk.jpg": (Image.new("CMYK", (9, 9), (255, 0, 155, 0)), {}, (0, 255, 100)),
    "translucent.png": (Image.new("RGBA", (9, 9), (255, 0, 128, 128)), {}, (192, 64, 128)),
    "transparent_gray.png": (Image.new("LA", (9, 9), (10, 0)), {}, (128, 128, 128)),
    "16_bit.png": (Image.fromarray(np.full((9, 9), 32768, np.uint16)), {}, (128, 128, 128)),
    "16_bit_dark.tif": (Image.fromarray(np.full((9, 9), 250, ">u2")), {}, (1, 1, 1)),
    "float.tiff": (Image.new("F", (9, 9), 0.25), {}, (64, 64, 64)),
    "tiny.bmp": (Image.new("RGB", (1, 1), (1, 20, 250)), {}, (1, 20, 250)),
    "wide.webp": (Image.new("RGB", (5000, 2), (1, 20, 250)), {"lossless": True}, (1, 20, 250)),
    "tall.jpg": (Image.new("RGB", (1, 3000), (90, 90, 90)), {}, (90, 90, 90)),
}


@pytest.mark.parametrize("name", IMAGE_CASES)
def test_every_color_mode_is_converted_to_rgb_of_requested_size(directory, name, each_scan_type):
    """16-bit values are scaled, and transparent pixels are composited over mid-gray."""
    image, options, color = IMAGE_CASES[name]
    image.save(directory / name, **options)
    bank = scan_directory(directory).draw(seed=0, index=0, count=20, size=16)
    assert (bank.shape, bank.dtype) == ((20, 16, 16, 3), np.uint8)
    assert np.abs(bank - np.array(color)).max() <= 1


@pytest.mark.parametrize("suffix", [".jfif", ".jpe", ".mpo", ".avif", ".HEIC", ".jp2", ".ppm", ".tga", ".qoi", ".pcx"])
def test_additional_formats_are_decoded(directory, suffix, each_scan_type):
    pillow_heif.register_heif_opener()
    Image.new("RGB", (32, 32), (200, 40, 90)).save(directory / f"image{suffix}")
    found = scan_directory(directory)
    assert (found.names, found.skipped, found.ignored) == ((f"image{suffix}",), (), ())
    assert np.abs(found.draw(0, 0, 2, 8) - np.array([200, 40, 90])).max() <= 3  # the lossy formats' error


def test_warnings_name_every_unused_entry(directory, each_scan_type):
    write_solid_image(directory / "good.png")
    write_solid_image(directory / "z.eps")
    for name in ("raw.cr3", "escape\x1b[2J.txt", "corrupt.heic", "corrupt.avif"):
        (directory / name).write_text("This text is not an image.")
    os.mkfifo(directory / "pipe.jpg")
    for name, target in {"album": "unmounted", "lost.jfif": "missing", "parent": "..", "self": "self"}.items():
        (directory / name).symlink_to(target)
    assert OverlaySource("photos", 8, scan_directory(directory)).collect_warnings(1) == [
        "Skipped 3 unusable images, first: corrupt.avif, corrupt.heic, lost.jfif.",
        r"Ignored 7 files that are not images: album, 'escape\x1b[2J.txt', parent, pipe.jpg, raw.cr3, self, z.eps.",
    ]
    (directory / "good.png").unlink()
    for name in ("corrupt.heic", "corrupt.avif", "lost.jfif"):
        (directory / name).unlink()
    with pytest.raises(Refusal, match=r"Not recognized as images: album, .*raw\.cr3"):
        scan_directory(directory)


def test_unwritable_cache_does_not_stop_the_scan(directory, each_scan_type):
    write_solid_image(directory / "a.png")
    (directory.parent / "cache").touch()  # Unlike a permission bit, this also stops root.
    assert scan_directory(directory).names == ("a.png",)


@pytest.mark.parametrize(
    "thorough_files, digest",
    [
        (2, "1847a6a444133a8ef069773792fe909299d1caca72fd2357b05b0d480e501b23"),
        (10, "1847a6a444133a8ef069773792fe909299d1caca72fd2357b05b0d480e501b23"),
        (0, "72ecf82202d049712bde1972876bb5b36333808cc38fa0df659c412d366c0674-quick"),
    ],
)
def test_stored_run_keeps_its_images_when_more_formats_decode(directory, monkeypatch, thorough_files, digest):
    """Each `digest` was recorded for these files when only the BMP files decoded."""
    monkeypatch.setattr(scanning, "MAX_THOROUGH_FILES", thorough_files)
    pillow_heif.register_heif_opener()
    for index, name in enumerate(["a.bmp", "b.bmp", "c.jfif", "d.avif", "sub/e.heic"]):
        write_solid_image(directory / name, 40 * index, (64, 64))
    Image.new("RGB", (64, 64)).save(directory / "phone.jpg", "HEIF")
    current = scan_directory(directory)
    recorded = current.rescan_for_digest(digest)
    assert (current.count, recorded.names, recorded.digest) == (6, ("a.bmp", "b.bmp"), digest)
    assert "began with: c.jfif, d.avif, sub/e.heic." in OverlaySource("photos", 8, recorded).collect_warnings(1)[1]
    write_solid_image(directory / "a.bmp", 1, (64, 64))
    assert scan_directory(directory).rescan_for_digest(digest).digest != digest


def test_exif_orientation_is_applied(directory, each_scan_type):
    upright = np.repeat(np.linspace(0, 255, 400).astype(np.uint8)[:, None], 300, axis=1)  # Dark at the top.
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    Image.fromarray(np.rot90(upright)).save(directory / "sideways.jpg", exif=exif)
    bank = scan_directory(directory).draw(0, 0, 20, 8).astype(int)
    assert (bank[:, -1] - bank[:, 0]).min() > 30


def test_crops_cover_area_and_aspect_ranges_and_half_are_flipped(directory):
    write_gradient_image(directory / "ramp.png")
    bank = scan_directory(directory).draw(0, 0, 600, 16).astype(float)
    # These pixels are 3/4 of the window apart.
    width, height = (bank[:, 8, 14, 0] - bank[:, 8, 2, 0]) / 192, (bank[:, 14, 8, 1] - bank[:, 2, 8, 1]) / 192
    area, aspect = np.abs(width) * height, np.abs(width) / height
    np.testing.assert_allclose([area.min(), aspect.min(), aspect.max()], [0.08, 3 / 4, 4 / 3], rtol=0.07)
    assert area.max() > 0.92
    assert 0.43 < (width < 0).mean() < 0.57
    centers = bank[..., :2].mean(axis=(1, 2))
    assert (centers.min(axis=0) < 70).all() and (centers.max(axis=0) > 185).all()


def test_panorama_crops_cover_its_full_width(directory):
    write_gradient_image(directory / "panorama.png", 256, 4)
    columns = scan_directory(directory).draw(0, 0, 100, 4)[..., 0].astype(int)
    assert columns.min() < 20 and columns.max() > 235
    assert np.ptp(columns, axis=(1, 2)).max() <= 6


def test_a_bank_depends_only_on_its_arguments_and_the_images(directory, monkeypatch, each_scan_type):
    for index in range(5):
        write_gradient_image(directory / f"{index}.png", 40 + index, 50)
    found = scan_directory(directory)
    bank = found.draw(3, 7, 12, 8)
    assert len({image.tobytes() for image in [*bank, *found.draw(3, 8, 12, 8), *found.draw(4, 7, 12, 8)]}) == 36
    monkeypatch.setattr(scanning, "THREAD_COUNT", 1)
    copy = scan_directory(shutil.copytree(directory, directory.parent / "copy", copy_function=shutil.copy))
    np.testing.assert_array_equal(copy.draw(3, 7, 12, 8), bank)
    assert copy.digest == found.digest


def test_bank_is_stratified_by_directory_and_banks_cover_every_image(directory):
    for level in range(60):
        write_solid_image(directory / f"class_{level // 6}" / f"{level}.png", level)
    found = scan_directory(directory)
    banks = np.array([found.draw(0, index, 20, 1)[:, 0, 0, 0] for index in range(20)])
    for levels in banks:
        assert len(set(levels)) == 20
        assert np.bincount(levels // 6).tolist() == [2] * 10
    assert set(banks.ravel()) == set(range(60))
    assert len(set(banks[:, 0] // 6)) > 3  # The bank is shuffled.


def test_few_images_are_all_used_equally_and_decoded_once(directory, decoded_images):
    for level in range(3):
        write_solid_image(directory / f"{level}.png", level)
    found = scan_directory(directory)
    decoded_images.clear()
    assert sorted(np.bincount(found.draw(0, 0, 10, 2)[:, 0, 0, 0])) == [3, 3, 4]
    assert sorted(name for name, _ in decoded_images) == ["0.png", "1.png", "2.png"]


def test_large_jpeg_is_downscaled_as_far_as_minimum_crop_allows(directory, decoded_images):
    write_solid_image(directory / "large.jpg", size=(1600, 1200))
    scan_directory(directory).draw(0, 0, 1, 60)
    assert decoded_images[-1] == ("large.jpg", (400, 300))


def test_each_image_is_found_once_in_name_order(directory, each_scan_type):
    """The result does not depend on suffix case, depth, Unicode form, or the links to an image."""
    names = ("a/b/c.Jpeg", "a/d.PNG", "b.JPG", "z.png", "e\u0301.png", "写真/海.png")
    for name in reversed(names):
        write_solid_image(directory / name)
    write_solid_image(directory.parent / "beside" / "stranger.png")
    write_solid_image(directory.parent / "elsewhere" / "linked.png")
    links = {"a/b/loop": "..", "a/up": "../..", "again": "a", "self": "self", "c.jpg": "b.JPG", "猫": "../elsewhere"}
    for link, target in links.items():
        (directory / link).symlink_to(target)
    found = scan_directory(directory)
    assert (found.names, found.count, found.skipped) == ((*names, "猫/linked.png"), 7, ())


def test_unusable_images_are_skipped_and_other_files_ignored(directory, monkeypatch):
    """Hidden and non-image files are not even counted as skipped."""
    monkeypatch.setattr(image_files, "MAX_PIXELS", 100_000)
    for name in ("good.jpg", ".hidden.jpg", ".thumbnails/a.jpg"):
        write_solid_image(directory / name)
    for name in ("notes.txt", "._good.jpg", "text.jpg"):
        (directory / name).write_text("not an image")
    os.mkfifo(directory / "pipe.jpg")
    write_solid_image(directory / "big" / "huge.png", size=(400, 400))
    (directory / "empty.png").touch()
    (directory / "dangling.jpg").symlink_to("nowhere.jpg")
    write_truncated_jpeg(directory / "cut.jpg")
    for found in (scan_directory(directory), scan_directory(directory)):
        assert found.names == ("good.jpg",)
        assert found.skipped == ("big/huge.png", "cut.jpg", "dangling.jpg", "empty.png", "text.jpg")


def test_source_without_usable_image_is_rejected_without_writes(directory, each_scan_type):
    with pytest.raises(Refusal, match="is empty"):
        find_photographs("")
    with pytest.raises(Refusal, match="absent: No such file"):
        scan_directory(directory / "absent")
    with pytest.raises(Refusal, match="no images"):
        scan_directory(directory)
    (directory / "broken.jpg").touch()
    with pytest.raises(Refusal, match=r"None of the 1 images .* broken\.jpg"):
        scan_directory(directory)
    with pytest.raises(Refusal, match="Not a directory"):
        scan_directory(directory / "broken.jpg")
    assert list(directory.parent.iterdir()) == [directory]


@pytest.mark.parametrize("source", ["places365", "places365_val"])
def test_missing_places365_is_rejected_with_fetch_command(directory, source):
    """There is no fallback to another source, not even to the other Places365 split."""
    other = "places365_val/val_256" if source == "places365" else "places365/data_256"
    write_solid_image(directory.parent / "data" / other / "a.jpg")
    with pytest.raises(Refusal, match=f"`python -m experiments.data fetch {source}` downloads it"):
        find_photographs(source)


@pytest.mark.parametrize("validation", ["val_256", "places365_standard/val"])
def test_validation_images_are_not_accepted_as_training_set(directory, validation):
    write_solid_image(directory.parent / "data" / "places365" / validation / "1.jpg")
    with pytest.raises(Refusal, match="Use --overlay places365_val"):
        find_photographs("places365")
    assert find_photographs("places365_val").names == ("1.jpg",)


@pytest.mark.parametrize("training", ["places365_standard/train", "data_256", "train"])
def test_places365_uses_only_its_training_images(directory, training):
    for name in (f"{training}/abbey/1.jpg", "places365_standard/val/abbey/2.jpg", "val_256/3.jpg"):
        write_solid_image(directory.parent / "data" / "places365" / name)
    assert find_photographs("places365").names == ("abbey/1.jpg",)


def test_second_scan_uses_cache_and_source_is_not_written(directory, decoded_images):
    write_solid_image(directory / "a.png")
    assert scan_directory(directory) == scan_directory(directory)
    assert len(decoded_images) == 1
    assert list(directory.iterdir()) == [directory / "a.png"]


def test_stale_or_corrupt_cache_is_rebuilt(directory, each_scan_type):
    write_solid_image(directory / "a.bmp", 1)
    first, before = scan_directory(directory), (directory / "a.bmp").stat()
    write_solid_image(directory / "a.bmp", 2)
    while (directory / "a.bmp").stat().st_ctime_ns == before.st_ctime_ns:  # The file system's clock is coarse.
        write_solid_image(directory / "a.bmp", 2)
    os.utime(directory / "a.bmp", ns=(before.st_atime_ns, before.st_mtime_ns))
    edited = scan_directory(directory)
    write_solid_image(directory / "b.bmp")
    extended = scan_directory(directory)
    assert len({first.digest, edited.digest, extended.digest}) == 3

    [cache] = (directory.parent / "cache" / "photographs").glob("*.json")
    cache_text = cache.read_text()
    cache.write_text(cache_text[:20])
    assert scan_directory(directory) == extended
    assert cache.read_text() == cache_text


def test_image_deleted_after_scan_raises_stop_with_its_name(directory, each_scan_type):
    write_solid_image(directory / "gone.png")
    found = scan_directory(directory)
    (directory / "gone.png").unlink()
    with pytest.raises(Stop, match=r"gone\.png"):
        found.draw(0, 0, 1, 4)


def test_quick_scan_decodes_only_a_sample(directory, decoded_images, quick_scan):
    for level in range(200):
        write_solid_image(directory / f"{level}.png", level)
    (directory / "page.jpg").write_text("<html>")
    (directory / "empty.jpg").touch()
    found = scan_directory(directory)
    assert (found.count, found.skipped, len(decoded_images)) == (200, ("empty.jpg", "page.jpg"), scanning.SAMPLE_SIZE)
    assert sorted(found.draw(0, 0, 200, 1)[:, 0, 0, 0]) == list(range(200))


def test_corrupt_image_after_quick_scan_has_deterministic_fallback(directory, quick_scan, monkeypatch):
    for level in range(1, 10):
        write_solid_image(directory / f"{level}.png", level)
    write_truncated_jpeg(directory / "5.jpg")
    found = scan_directory(directory)
    banks = [found.draw(0, index, 10, 2) for index in range(6)]
    assert all(set(bank.ravel()) == set(range(1, 10)) for bank in banks)
    assert found.corrupt_names == {"5.jpg"}
    assert len({np.bincount(bank.ravel()).argmax() for bank in banks}) > 1  # The fallback image varies.
    monkeypatch.setattr(scanning, "THREAD_COUNT", 1)
    np.testing.assert_array_equal(scan_directory(directory).draw(0, 5, 10, 2), banks[5])


def test_quick_scan_falls_back_to_thorough_when_most_images_are_corrupt(directory, quick_scan):
    for index in range(3):
        write_truncated_jpeg(directory / f"{index}.jpg")
    with pytest.raises(Refusal, match="None of the 3 images"):
        scan_directory(directory)
    write_solid_image(directory / "good.png")
    assert scan_directory(directory).names == ("good.png",)


@pytest.mark.parametrize("limit, value", [("MAX_BANK_PIXELS", 10 * 12 * 9), ("MAX_BANK_BYTES", 10 * 378)])
def test_bank_respects_byte_and_pixel_limits(directory, decoded_images, quick_scan, monkeypatch, limit, value):
    monkeypatch.setattr(photographs, limit, value)
    for level in range(60):
        write_solid_image(directory / f"class_{level // 6}" / f"{level}.bmp", level)  # 378 bytes
    found = scan_directory(directory)
    decoded_images.clear()
    levels, counts = np.unique(found.draw(0, 0, 30, 1)[:, 0, 0, 0], return_counts=True)
    assert (len(decoded_images), list(levels // 6), set(counts)) == (10, list(range(10)), {3})


def test_a_run_that_recorded_a_thorough_scan_keeps_its_images(directory, quick_scan):
    """The digest and the levels are what release 0.1.0 gave for these files."""
    for level in range(9):
        write_solid_image(directory / f"{level}.bmp", level)
    write_truncated_jpeg(directory / "4.jpg")
    digest = "8a7bfd506b8031d5c6c57f47855a5833d2299e04bde4a7f91d40bbdbb2cf7f58"
    quick = scan_directory(directory)
    found = quick.rescan_for_digest(digest)
    assert (found.digest, found.draw(1, 2, 6, 1)[:, 0, 0, 0].tolist()) == (digest, [0, 5, 2, 8, 6, 3])
    assert quick.rescan_for_digest(quick.digest) is quick and quick.count == found.count + 1


def test_empty_bank_raises_value_error(directory):
    write_solid_image(directory / "a.png")
    with pytest.raises(ValueError, match="count=0"):
        scan_directory(directory).draw(0, 0, 0, 4)


def test_import_needs_no_jax():
    script = "import sys, simgrl_jax.data.photographs; assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], check=True)
