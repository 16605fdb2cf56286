"""DICOM images against values worked out by hand, and against DCMTK."""

import io
import shutil
import subprocess
import warnings
from pathlib import Path

import imagecodecs
import numpy as np
import pydicom
import pytest
from messy_tables import read
from PIL import Image
from pydicom import uid
from support import run

import fedtail
from fedtail import FedtailError
from fedtail.data.read.images.dicom import open_dicom
from fedtail.store import model_file

PUBLIC_FILES = Path(pydicom.__file__).parent / "data" / "test_files"
RAMP = [0, 819, 1638, 4095]
SHOWN_RAMP = [0, 51, 102, 255]


def item(**elements):
    made = pydicom.Dataset()
    made.update(elements)
    return made


def scan(row, dtype=np.uint16, interpretation="MONOCHROME2", **elements):
    file = item(SOPClassUID=uid.SecondaryCaptureImageStorage)
    file.set_pixel_data(np.array([row] * 4, dtype), interpretation, 16)
    file.update(elements)
    return file


def saved(file):
    stream = io.BytesIO()
    file.save_as(stream, enforce_file_format=True)
    return stream.getvalue()


def shown(file, **options):
    return np.asarray(open_dicom(saved(file), "scan", **options))[0].tolist()


def table(entries, first=0, bits=12, dtype="<u2"):
    made = pydicom.Dataset()
    made.add_new("LUTDescriptor", "SS" if first < 0 else "US", [len(entries) % 2**16, first, bits])
    made.add_new("LUTData", "OW", np.asarray(entries).astype(dtype).tobytes())
    return [made]


def groups(centre):
    rescaling = [item(RescaleSlope=2, RescaleIntercept=-1000)]
    window = [item(WindowCenter=centre, WindowWidth=400)]
    return item(PixelValueTransformationSequence=rescaling, FrameVOILUTSequence=window)


@pytest.mark.parametrize(
    ("elements", "expected"),
    [
        ({"VOILUTSequence": table(range(4096))}, SHOWN_RAMP),
        ({"VOILUTSequence": table(range(4096), bits=16)}, SHOWN_RAMP),
        ({"VOILUTSequence": table(range(4096)), "WindowCenter": 5, "WindowWidth": 9}, SHOWN_RAMP),
        ({"VOILUTSequence": table(np.arange(2**16).clip(0, 4095))}, SHOWN_RAMP),
        ({"VOILUTSequence": table(np.arange(4096) // 16, bits=8)}, SHOWN_RAMP),
        ({"VOILUTSequence": table(np.arange(4096) // 16, bits=8, dtype="u1")}, SHOWN_RAMP),
        ({"VOILUTSequence": table([819, 3276], first=819)}, [51, 51, 204, 204]),
        (
            {
                "VOILUTSequence": table(range(4096), -1024),
                "RescaleIntercept": -1024,
                "RescaleSlope": 1,
            },
            SHOWN_RAMP,
        ),
        ({"ModalityLUTSequence": table(range(4095, -1, -1))}, [255, 204, 153, 0]),
        ({"PresentationLUTShape": "INVERSE"}, [255, 204, 153, 0]),
        ({"PresentationLUTShape": "INVERSE", "interpretation": "MONOCHROME1"}, [255, 204, 153, 0]),
        ({"PresentationLUTSequence": table([0, 0, 0, 4095])}, [0, 0, 0, 255]),
        ({"WindowCenter": 0.5, "WindowWidth": 0.2}, SHOWN_RAMP),
        ({"WindowCenter": 0, "WindowWidth": 0}, SHOWN_RAMP),
        ({"WindowCenter": None, "WindowWidth": None, "RescaleSlope": None}, SHOWN_RAMP),
        ({"WindowCenter": [819, 9], "WindowWidth": [2, 9]}, [0, 255, 255, 255]),
        # 255 / (1 + e) is 68.6, and 255 / (1 + e⁻⁴) is 250.4.
        (
            {"WindowCenter": 819, "WindowWidth": 3276, "VOILUTFunction": "SIGMOID"},
            [69, 128, 186, 250],
        ),
        (
            {
                "RescaleSlope": -1,
                "RescaleIntercept": 4095,
                "WindowCenter": 2048,
                "WindowWidth": 4096,
            },
            [255, 204, 153, 0],
        ),
    ],
)
def test_display_settings(elements, expected):
    assert shown(scan(RAMP, **elements)) == expected


@pytest.mark.parametrize(
    "elements",
    [
        {"SharedFunctionalGroupsSequence": [groups(40)]},
        {"PerFrameFunctionalGroupsSequence": [groups(40), groups(900)]},
    ],
)
def test_an_enhanced_file_s_window_is_found(elements):
    # The stored values stand for -1000, -60, 40 and 1000. The window runs from -160 to 239.
    assert shown(scan([0, 470, 520, 1000], **elements)) == [0, 64, 128, 255]


@pytest.mark.parametrize("interpretation", ["MONOCHROME2", "MONOCHROME1"])
@pytest.mark.parametrize(
    "padding",
    [
        [("PixelPaddingValue", "SS", -2000)],
        [("PixelPaddingValue", "US", 2**16 - 2000)],
        [("PixelPaddingValue", "SS", -1500), ("PixelPaddingRangeLimit", "SS", -3000)],
    ],
)
def test_padding_is_black_and_outside_the_range(padding, interpretation):
    file = scan([-2000, 0, 20, 100], np.int16, interpretation)
    for element in padding:
        file.add_new(*element)
    expected = [0, 0, 51, 255] if interpretation == "MONOCHROME2" else [0, 255, 204, 0]
    assert shown(file) == expected


def test_a_stored_model_may_go_by_fewer_settings():
    further = {"PresentationLUTShape": "INVERSE", "SharedFunctionalGroupsSequence": [groups(40)]}
    assert shown(scan(RAMP, **further), all_settings=False) == SHOWN_RAMP
    short = table([819, 3276], first=819)
    assert shown(scan(RAMP, VOILUTSequence=short), all_settings=False) == [0, 0, 255, 255]


def test_a_model_file_says_which_settings_its_images_followed():
    for index in range(20):
        path = Path("set", "ab"[index % 2], f"{index}.dcm")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(saved(scan([0, 100 + index, 3000, 4095][:: 1 - 2 * (index % 2)])))
    Path("inverse.dcm").write_bytes(saved(scan(RAMP, PresentationLUTShape="INVERSE")))
    result = run(data="set", model="linear", clients=1, lr=0.1)
    assert fedtail.load(result).predict(["inverse.dcm"]).tolist() == ["b"]
    metadata, tensors = model_file.load(result.path)
    earlier = type(metadata)(**metadata.model_dump(exclude={"all_dicom_settings"}))
    model_file.save(Path("earlier.safetensors"), earlier, tensors, {})
    assert fedtail.load("earlier.safetensors").predict(["inverse.dcm"]).tolist() == ["a"]


@pytest.mark.parametrize("dtype", [np.uint16, np.int16])
@pytest.mark.parametrize(
    ("syntax", "encode"),
    [
        (uid.JPEGLosslessSV1, lambda a: imagecodecs.ljpeg_encode(a.view("u2"), bitspersample=16)),
        (uid.JPEGLSLossless, lambda a: imagecodecs.jpegls_encode(a.view("u2"))),
        (uid.JPEG2000Lossless, lambda a: imagecodecs.jpeg2k_encode(a, codecformat="J2K")),
        (uid.RLELossless, None),
    ],
)
def test_lossless_formats(syntax, encode, dtype):
    file = scan(np.array(RAMP) - (1000 if dtype == np.int16 else 0), dtype)
    if encode is None:
        file.compress(syntax, encoding_plugin="pydicom")
    else:
        file.PixelData = pydicom.encaps.encapsulate([bytes(encode(file.pixel_array))])
        file.file_meta.TransferSyntaxUID = syntax
    assert shown(file) == SHOWN_RAMP


def test_a_big_endian_palette():
    file = item(SOPClassUID=uid.SecondaryCaptureImageStorage)
    file.set_pixel_data(np.array([[0, 1]], np.uint8), "PALETTE COLOR", 8)
    file["PixelData"].VR = "OB"
    file.file_meta.TransferSyntaxUID = uid.ExplicitVRBigEndian
    for colour, level in (("Red", 0xFFFF), ("Green", 0x8000), ("Blue", 0x00FF)):
        file.add_new(f"{colour}PaletteColorLookupTableDescriptor", "US", [2, 0, 16])
        file.add_new(f"{colour}PaletteColorLookupTableData", "OW", level.to_bytes(4, "big"))
    assert shown(file) == [[0, 0, 0], [255, 128, 1]]


@pytest.mark.parametrize("implicit", [True, False])
def test_files_with_no_preamble_are_read_and_blank_ones_named(implicit):
    for name, row in (("set/a/IM1", RAMP), ("set/b/smith.dcm", [7, 7, 9, 9])):
        file = scan(row)
        del file.file_meta
        Path(name).parent.mkdir(parents=True)
        file.save_as(name, implicit_vr=implicit, little_endian=True)
    dataset = read("set", label=None)
    assert dataset.inputs[0, 0, :, 0].tolist() == SHOWN_RAMP
    assert dataset.notices[0].text == "Warning: 1 of 2 images are blank or have only two levels."
    assert "smith.dcm" in dataset.notices[0].in_full


def test_a_report_is_refused_as_one():
    with pytest.raises(FedtailError, match="rtplan holds no image"):
        open_dicom((PUBLIC_FILES / "rtplan.dcm").read_bytes(), "rtplan")


def by_dcmtk(path, file):
    """The first frame as DCMTK shows it, or None if it cannot."""
    window = ["--use-window", "1"] if file.get("WindowWidth") else ["--min-max-window"]
    for program in ("dcmj2pnm", "dcml2pnm"):
        command = [program, "--no-overlays", *window, "--write-raw-pnm", path]
        result = subprocess.run(command, capture_output=True)
        if result.returncode == 0:
            return np.asarray(Image.open(io.BytesIO(result.stdout)))
    return None


#: Files that are damaged on purpose, and two whose 32-bit values DCMTK reads in another order than
#: it does those of their little-endian twins.
NOT_ORDINARY = {"MR_truncated", "badVR", "rtdose_expb", "rtdose_expb_1frame"}


@pytest.mark.skipif(not shutil.which("dcmj2pnm"), reason="needs DCMTK")
@pytest.mark.slow
def test_pydicom_s_public_files_agree_with_dcmtk():
    differences = {}
    for path in sorted(PUBLIC_FILES.glob("*.dcm")):
        with warnings.catch_warnings(action="ignore"):
            file = pydicom.dcmread(path, force=True)
            if path.stem in NOT_ORDINARY or "Rows" not in file or "PixelData" not in file:
                continue
            expected = by_dcmtk(path, file)
            if expected is not None:
                found = np.asarray(open_dicom(path.read_bytes(), path.name), int)
                differences[path.stem] = int(np.abs(found - expected).max())
    assert len(differences) >= 45
    assert max(differences.values()) <= 1, differences
